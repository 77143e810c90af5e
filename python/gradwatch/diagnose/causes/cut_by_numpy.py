"""A part of the forward pass is computed in NumPy."""

from gradwatch.diagnose.causes.cut import Cut
from gradwatch.trace.cuts import GapKind


class CutByNumpy(Cut):
    name = "cut_by_numpy"
    kinds = (GapKind.ARRAY,)
