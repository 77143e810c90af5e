"""The loss depends on the weights only through integers or booleans, as `argmax` gives."""

from collections.abc import Iterable

from gradwatch.diagnose.causes.cut import Cut
from gradwatch.diagnose.fixes.fix import Rewrite
from gradwatch.diagnose.source import names, syntax
from gradwatch.trace.cuts import GapKind
from gradwatch.wording import code, say


class CutByChoice(Cut):
    name = "cut_by_choice"
    kinds = (GapKind.CHOICE,)

    def own_words(self) -> dict[str, str]:
        words, op = super().own_words(), code(names.op_name(self.call.op))
        inner = say("cut.within", op=op, cut=words["cut"])
        return {**words, "chooser": words["cut"] if syntax.is_direct(self.call) else inner}

    def rewrites(self) -> Iterable[Rewrite]:
        is_stored = self.call.op in ("__setitem__", "copy_")
        return [self.advice("store_as_floats")] if is_stored else super().rewrites()
