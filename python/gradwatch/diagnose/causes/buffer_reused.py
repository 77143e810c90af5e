"""A mask, an index or a buffer, which needs no gradient but is saved all the same."""

from collections.abc import Iterable

from gradwatch.diagnose.causes.overwrite import Overwrite
from gradwatch.diagnose.fixes import strategies
from gradwatch.diagnose.fixes.fix import Rewrite


class BufferReused(Overwrite):
    name = "buffer_reused"
    remedies = ("no_grad_buffer", "data", "retain_graph")

    def applies(self) -> bool:
        save = self.story.save
        return bool(save and not (save.requires_grad or save.is_result))

    def rewrites(self) -> Iterable[Rewrite]:
        return strategies.for_an_overwrite(strategies.MOVE_THE_WRITE_BY_HAND, saves_first=True)
