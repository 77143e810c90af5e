"""The weights changed between a forward pass and its backward."""

from gradwatch.diagnose.causes.old_graph import OldGraph
from gradwatch.wording import say


class WeightsUpdated(OldGraph):
    name = "weights_updated"
    remedies = ("detach_loss", "reorder_steps", "retain_graph", "downgrade", "data")

    def applies(self) -> bool:
        return self.story.is_weight

    def error_headline_key(self) -> str:
        return "weights"

    def what_happened(self) -> list[str]:
        return [] if self.story.values_unchanged else super().what_happened()

    def detail(self) -> list[str]:
        story = self.story
        is_plain = not (
            story.values_unchanged
            or story.is_write_above_save
            or story.write_op.startswith("embedding")
        )
        if is_plain and story.carrier_names:
            return [say("explain.fresh_forward", **story.words)]
        return super().detail()
