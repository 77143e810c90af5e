"""A forward pass saved a `.grad` tensor, and a later backward added into it."""

from collections.abc import Iterable

from gradwatch.diagnose.causes.overwrite import Overwrite
from gradwatch.diagnose.fixes import copies, strategies
from gradwatch.diagnose.fixes.fix import Rewrite
from gradwatch.trace.model import ACCUMULATE_OP


class GradAccumulated(Overwrite):
    name = "grad_accumulated"
    remedies = ("detach", "retain_graph")

    def applies(self) -> bool:
        return self.story.write_op == ACCUMULATE_OP

    def rewrites(self) -> Iterable[Rewrite]:
        return [copies.copy_at_the_save, strategies.MOVE_THE_WRITE_BY_HAND]
