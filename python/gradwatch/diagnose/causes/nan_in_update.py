"""A call between two passes spoiled a weight, or what it computed from a gradient."""

from gradwatch.diagnose.causes.not_finite import NotFinite
from gradwatch.trace.nans import NanIncident
from gradwatch.wording import say


class NanInUpdate(NotFinite):
    name = "nan_in_update"
    remedies = ()
    caption = "nan.caption_forward"

    @property
    def stage(self) -> str:
        return "update" if self.source.in_update else "after"

    def applies(self) -> bool:
        if not isinstance(self.story.incident, NanIncident):
            return False
        return self.source.in_update or self.source.after_backward

    def course(self) -> list[str]:
        return super().course() if self.source.in_update else [say("nan.after")]

    def headline_key(self) -> str:
        start = f"{self.stage}_given" if self.source.was_given else self.stage
        return f"nan.{start}" if self.leaves() else f"nan.{start}_loss"
