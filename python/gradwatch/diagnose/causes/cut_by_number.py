"""The values left PyTorch as Python numbers, by `.item()`, `float()` or `.tolist()`."""

from gradwatch.diagnose.causes.cut import Cut
from gradwatch.trace.cuts import GapKind


class CutByNumber(Cut):
    name = "cut_by_number"
    kinds = (GapKind.NUMBER,)
