"""An update between two passes put values that are not finite into a weight."""

from gradwatch.diagnose.causes.not_finite import NotFinite
from gradwatch.trace.nans import NanIncident


class NanInUpdate(NotFinite):
    name = "nan_in_update"
    remedies = ()
    caption = "nan.caption_forward"
    stage = "update"

    def applies(self) -> bool:
        return isinstance(self.story.incident, NanIncident) and self.source.in_update

    def headline_key(self) -> str:
        start = "update_given" if self.source.was_given else "update"
        return f"nan.{start}" if self.leaves() else f"nan.{start}_loss"
