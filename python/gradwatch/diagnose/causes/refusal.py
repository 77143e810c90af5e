"""What the causes share in which PyTorch refused a write at once."""

import ast
from collections.abc import Iterable
from functools import cached_property, partial
from itertools import takewhile

from gradwatch.diagnose.causes.cause import Cause
from gradwatch.diagnose.evidence import leaves, readers, schedule
from gradwatch.diagnose.evidence.readers import Reader
from gradwatch.diagnose.evidence.schedule import Act
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.fixes import out_of_place, unrecorded
from gradwatch.diagnose.fixes.fix import Fix, Rewrite, advice, offer
from gradwatch.diagnose.fixes.ranking import first_of
from gradwatch.diagnose.source import syntax
from gradwatch.diagnose.source.patch import Patch, as_kind, known, require
from gradwatch.wording import code, listing


class RefusedWrite(Cause):
    advice_for_readers = "copy_first"

    def headline_key(self) -> str:
        return "view" if self.story.write else "bare"

    @property
    def is_by_module(self) -> bool:
        write = self.story.write
        return write is not None and self.story.namer.inplace_module(write.call) is not None

    @cached_property
    def readers(self) -> list[Reader]:
        return readers.of(self.story)

    def awaiting(self) -> list[Reader]:
        """Those that a new tensor at the write itself would wrongly leave with the old values."""
        return self.readers

    def rewrites(self) -> Iterable[Rewrite]:
        if awaiting := self.awaiting():
            names = listing([*dict.fromkeys(code("".join(one.path)) for one in awaiting)])
            by_hand = partial(offer, key=self.advice_for_readers, readers=names)
            return [partial(out_of_place.copy_for, awaiting), by_hand]
        if self.is_by_module:
            return [out_of_place.module_out_of_place, advice("module_by_hand")]
        return self.rewrites_of_own_write()

    def rewrites_of_own_write(self) -> Iterable[Rewrite]:
        return [out_of_place.to_new_tensor, advice("copy_by_hand")]


def put_under_no_grad(story: Story, effect: str | None = None) -> Fix:
    call = known(story.write).call
    tree, node = known(story.syntax.of(call))
    require(syntax.is_within_torch(call) and not syntax.library_scopes(call))
    statement, here = tree.statement(node), story.activations[0]
    if leaves.shares_a_helper_with_results(story):
        here = story.activations[1]
        tree, statement = here.tree, as_kind(here.tree.parents[here.current], ast.Expr)
    match tree.parents[statement]:
        case ast.If(body=[_], orelse=[]) | ast.For(body=[_], orelse=[]) as block:
            statement = block if block.lineno == statement.lineno else statement
    # A statement that takes a gradient may build the graph that it differentiates.
    events = schedule.events_in(tree, [statement], here.bindings.copy())
    require(not schedule.of_kind(events, Act.BACKWARD, Act.GRAD))
    more = takewhile(partial(leaves.only_sets_a_leaf, here), tree.below(statement))
    patch = unrecorded.under_no_grad(story, Patch(), tree, statement, *(() if effect else more))
    return offer(story, "no_grad", patch, effect=effect)


write_under_no_grad = first_of(put_under_no_grad, advice("no_grad"))
