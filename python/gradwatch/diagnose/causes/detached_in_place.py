"""A saved tensor lost its history to `detach_()`."""

import ast
from collections.abc import Iterable

from gradwatch.diagnose.causes.cause import Cause
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.fixes.fix import Fix, Rewrite, advice, offer
from gradwatch.diagnose.source import edits
from gradwatch.diagnose.source.patch import Patch, as_kind, known, require
from gradwatch.diagnose.source.syntax import is_direct
from gradwatch.trace.model import IncidentKind


class DetachedInPlace(Cause):
    name = "detached_in_place"
    remedies = ("retain_graph",)

    def applies(self) -> bool:
        return self.story.kind is IncidentKind.DETACHED

    def headline_key(self) -> str:
        return "detached" if self.story.write else "bare"

    def rewrites(self) -> Iterable[Rewrite]:
        write = self.story.write
        is_of_a_gradient = write and ".grad." in (self.story.namer.expression(write.call) or "")
        if write and is_direct(write.call) and not is_of_a_gradient:
            return [advice("detach_out_of_place")]
        return [_clear_to_none, advice("set_to_none")]


def _clear_to_none(story: Story) -> Fix:
    tree, node = known(story.syntax.of(known(story.write).call))
    call = as_kind(node, ast.Call)
    require(as_kind(call.func, ast.Attribute).attr == "zero_grad" and not call.args)
    return offer(
        story, "set_to_none", edits.set_keyword(Patch(), tree, call, "set_to_none", "True")
    )
