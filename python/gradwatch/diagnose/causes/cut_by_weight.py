"""Computed values were put into a weight, as a hypernetwork's or an inner update's often are."""

from gradwatch.diagnose.causes.cut import Cut
from gradwatch.trace.cuts import GapKind


class CutByWeight(Cut):
    name = "cut_by_weight"
    kinds = (GapKind.WEIGHT,)
