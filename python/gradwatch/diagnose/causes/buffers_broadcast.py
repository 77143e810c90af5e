"""DistributedDataParallel refreshed a buffer that an earlier forward pass had saved."""

from collections.abc import Iterable

from gradwatch.diagnose.causes.overwrite import Overwrite
from gradwatch.diagnose.fixes.fix import Rewrite, advice
from gradwatch.trace.model import BROADCAST_OP


class BuffersBroadcast(Overwrite):
    name = "buffers_broadcast"

    def applies(self) -> bool:
        return self.story.write_op == BROADCAST_OP

    def explanation(self) -> list[str]:
        return self.what_happened()

    def rewrites(self) -> Iterable[Rewrite]:
        return [advice("no_broadcast"), advice("one_forward")]
