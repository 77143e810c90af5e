"""One PyTorch call both saved and overwrote a tensor of its own."""

from collections.abc import Iterable

from gradwatch.diagnose.causes.overwrite import Overwrite
from gradwatch.diagnose.fixes.fix import Rewrite, advice
from gradwatch.trace.model import KnownBy


class InsidePytorch(Overwrite):
    name = "inside_pytorch"

    def applies(self) -> bool:
        return self.story.write is not None and self.story.write.known_by is KnownBy.INSIDE

    def rewrites(self) -> Iterable[Rewrite]:
        return [advice("spell_out")]
