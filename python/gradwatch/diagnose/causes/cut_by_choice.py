"""The loss depends on the weights only through integers or booleans, as `argmax` gives."""

from collections.abc import Iterable

from gradwatch.diagnose.causes.cut import Cut
from gradwatch.diagnose.fixes.fix import Rewrite
from gradwatch.trace.cuts import GapKind


class CutByChoice(Cut):
    name = "cut_by_choice"
    kinds = (GapKind.CHOICE,)

    def rewrites(self) -> Iterable[Rewrite]:
        is_stored = self.call.op in ("__setitem__", "copy_")
        return [self.advice("store_as_floats")] if is_stored else super().rewrites()
