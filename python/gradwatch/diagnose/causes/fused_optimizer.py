"""A fused optimizer step, which bumps no version."""

from gradwatch.diagnose.causes.old_graph import OldGraph
from gradwatch.diagnose.causes.uncounted import Uncounted


class FusedOptimizer(Uncounted, OldGraph):
    name = "fused_optimizer"
    remedies = ("detach_loss", "reorder_steps")

    def applies(self) -> bool:
        return self.is_unchecked and not self.story.is_counted and self.story.is_by_step
