"""A call writes to memory that it also reads, at other places, as a shift does."""

import ast
from collections.abc import Iterable

from gradwatch.diagnose.causes.one_line import Spot
from gradwatch.diagnose.causes.unfit_tensor import UnfitTensor
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.fixes.fix import Fix, Rewrite, offer
from gradwatch.diagnose.source import edits, syntax
from gradwatch.diagnose.source.arguments import arguments_on
from gradwatch.diagnose.source.patch import Patch, as_kind, known, only, require
from gradwatch.trace.model import IncidentKind


class OverlappingWrite(UnfitTensor):
    name = "overlapping_write"
    caption = "unwritable.caption_overlap"

    def applies(self) -> bool:
        return self.story.kind is IncidentKind.OVERLAP

    def headline_key(self) -> str:
        return "unwritable.overlap"

    def spots(self) -> list[Spot]:
        return [Spot(2, "unwritable.place.overlap", self.story.incident.refused)]

    def rewrites(self) -> Iterable[Rewrite]:
        return [self._copy_what_is_read, self.advice("overlap_by_hand")]

    def _copy_what_is_read(self, story: Story) -> Fix:
        call, address = known(story.incident.refused), known(story.save).memory.address
        tree, expression = known(story.syntax.of(call))
        require(syntax.is_direct(call))
        if call.op == "__setitem__":
            assignment = as_kind(tree.parents[expression], ast.Assign)
            given = as_kind(only(assignment.targets), ast.Subscript).slice, assignment.value
            read = [one for one, at in zip(given, call.arguments[1:], strict=True) if at == address]
        else:
            is_first_written = call.op.endswith("_")  # or else it is `out=`
            read = arguments_on(story.syntax, call, address)[is_first_written:]
        require(read)
        return offer(story, "copy_what_is_read", edits.call_method(Patch(), tree, read, "clone"))
