"""A view that was made under `no_grad` is written with gradients on."""

from collections.abc import Iterable

from gradwatch.diagnose.causes.refusal import RefusedWrite, write_under_no_grad
from gradwatch.diagnose.evidence import leaves
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.fixes.fix import Rewrite
from gradwatch.diagnose.fixes.ranking import when
from gradwatch.trace.model import IncidentKind


class NoGradView(RefusedWrite):
    name = "no_grad_view"
    remedies = ("data",)
    advice_for_readers = "write_to_base"

    def applies(self) -> bool:
        return self.story.kind is IncidentKind.NO_GRAD_VIEW

    def rewrites_of_own_write(self) -> Iterable[Rewrite]:
        return [*super().rewrites_of_own_write(), when(_needs_no_graph, write_under_no_grad)]


def _needs_no_graph(story: Story) -> bool:
    """In a forward pass, `no_grad` would cut off the layers that computed the new values."""
    write = story.write
    is_computed = write and write.target and write.target.operands_need_grad
    return not (write and is_computed) or bool(write.memory.owners) or leaves.sets_a_weight(story)
