"""The loss depends on the weights only through integers or booleans, as `argmax` gives."""

from gradwatch.diagnose.causes.cut import Cut
from gradwatch.trace.cuts import GapKind


class CutByChoice(Cut):
    name = "cut_by_choice"
    kinds = (GapKind.CHOICE,)
