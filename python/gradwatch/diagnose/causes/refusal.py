"""What the causes share in which PyTorch refused a write at once."""

from collections.abc import Iterable

from gradwatch.diagnose.causes.cause import Cause
from gradwatch.diagnose.evidence import schedule
from gradwatch.diagnose.evidence.schedule import Act
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.fixes import out_of_place
from gradwatch.diagnose.fixes.fix import Fix, Rewrite, advice, offer
from gradwatch.diagnose.fixes.ranking import first_of
from gradwatch.diagnose.source import edits, syntax
from gradwatch.diagnose.source.arguments import arguments_on
from gradwatch.diagnose.source.patch import Patch, known, require


class RefusedWrite(Cause):
    def headline_key(self) -> str:
        return "view" if self.story.write else "bare"

    @property
    def is_by_module(self) -> bool:
        write = self.story.write
        return write is not None and self.story.namer.inplace_module(write.call) is not None

    def rewrites(self) -> Iterable[Rewrite]:
        if self.is_by_module:
            return [out_of_place.module_out_of_place, advice("module_by_hand")]
        return self.rewrites_of_own_write()

    def rewrites_of_own_write(self) -> Iterable[Rewrite]:
        return [out_of_place.to_new_tensor, advice("copy_by_hand")]

    def is_whole_read_later(self) -> bool:
        """The tensor that the written view is part of, which would miss a write to a copy."""
        story, write = self.story, self.story.write
        found = story.syntax.of(write.call) if write else None
        if not (write and found and write.target and write.target.chain):
            return False
        tree, node = found
        wholes = arguments_on(story.syntax, write.target.chain[-1], write.memory.address)
        own = (whole for whole in wholes if whole in tree.parents)
        return any(syntax.is_read_after(tree, node, tree.text(whole)) for whole in own)


def _put_under_no_grad(story: Story) -> Fix:
    call = known(story.write).call
    tree, node = known(story.syntax.of(call))
    require(syntax.is_within_torch(call) and not syntax.library_scopes(call))
    statement = tree.statement(node)
    # A statement that takes a gradient may build the graph that it differentiates.
    events = schedule.events_in(tree, [statement], story.activations[0].bindings.copy())
    require(not schedule.of_kind(events, Act.BACKWARD, Act.GRAD))
    return offer(story, "no_grad", edits.under_no_grad(Patch(), tree, statement))


write_under_no_grad = first_of(_put_under_no_grad, advice("no_grad"))
