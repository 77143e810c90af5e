"""A forward call made values that are not finite, and they reached a gradient or the loss."""

from gradwatch.diagnose.causes.not_finite import NotFinite
from gradwatch.trace.nans import NanIncident


class NanInForward(NotFinite):
    name = "nan_in_forward"
    remedies = ("nan_to_num", "where_after")
    caption = "nan.caption_forward"

    @property
    def stage(self) -> str:
        return "forward"

    def applies(self) -> bool:
        return isinstance(self.story.incident, NanIncident) and self.source.in_forward

    def warnings(self) -> list[tuple[str, str]]:
        """They are about gradients. Where only the loss is spoiled, those remedies may do."""
        return super().warnings() if self.leaves() else []

    def headline_key(self) -> str:
        start = "given" if self.source.was_given else "forward"
        return f"nan.{start}" if self.leaves() else f"nan.{start}_loss"
