"""A checkpoint's recomputation left the path of its forward pass, and PyTorch raised."""

from collections.abc import Iterable

from gradwatch.diagnose.causes.recomputed import Recomputed
from gradwatch.diagnose.fixes.fix import Rewrite, advice
from gradwatch.trace.differences import Differs
from gradwatch.trace.model import IncidentKind


class CheckpointError(Recomputed):
    name = "checkpoint_error"
    remedies = ("determinism_check", "reentrant")

    def applies(self) -> bool:
        return self.story.kind is IncidentKind.RECOMPUTED

    def rewrites(self) -> Iterable[Rewrite]:
        if self.difference.kind is Differs.ROUTE:
            return [advice("setting_inside")]
        if self.difference.kind is Differs.COUNT:
            return [advice("unpack_the_list")]
        keys = ["backward_before_the_switch", "state_as_argument"]
        if self.difference.kind not in (Differs.ARGUMENT, Differs.NEEDS_GRAD, Differs.TENSOR):
            keys.insert(0, "no_state_in_checkpoint")
        return [*self.random_draws(), *map(advice, keys)]
