"""The loss was computed from weights, but none of them requires grad."""

from gradwatch.diagnose.causes.cut import Cut
from gradwatch.diagnose.causes.one_line import Spot
from gradwatch.trace.cuts import GapKind


class WeightsFrozen(Cut):
    name = "weights_frozen"
    kinds = (GapKind.FROZEN,)
    caption = "cut.caption_frozen"

    def headline_key(self) -> str:
        return "cut.frozen"

    def spots(self) -> list[Spot]:
        return [Spot(2, "cut.place.frozen", self.call), super().spots()[-1]]
