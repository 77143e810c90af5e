"""The forward values were finite, and a node's derivative at them is not."""

from gradwatch.diagnose.causes.not_finite import NotFinite
from gradwatch.trace.nans import NanIncident
from gradwatch.wording import say


class NanInBackward(NotFinite):
    name = "nan_in_backward"
    remedies = ("clip", "where_after")
    caption = "nan.caption_backward"

    @property
    def stage(self) -> str:
        return "backward"

    def applies(self) -> bool:
        return isinstance(self.story.incident, NanIncident)

    def headline_key(self) -> str:
        return "nan.arrived" if self.source.arrived else "nan.backward"

    def explanation(self) -> list[str]:
        return [say("nan.arrived")] if self.source.arrived else super().explanation()
