"""`tensor.data = ...` gave a saved tensor other memory."""

from collections.abc import Iterable

from gradwatch.diagnose.causes.uncounted import Uncounted
from gradwatch.diagnose.fixes import copies, postponing, strategies
from gradwatch.diagnose.fixes.fix import Rewrite
from gradwatch.trace.model import REBIND_OP


class DataRebound(Uncounted):
    name = "data_rebound"

    def applies(self) -> bool:
        return self.is_unchecked and self.story.write_op == REBIND_OP

    def rewrites(self) -> Iterable[Rewrite]:
        return [
            postponing.write_after_backward,
            copies.copy_at_the_save,
            strategies.MOVE_THE_WRITE_BY_HAND,
        ]
