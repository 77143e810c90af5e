"""A sharded weight changed before FSDP2 gathered it again for backward."""

from gradwatch.diagnose.causes.old_graph import OldGraph
from gradwatch.diagnose.causes.uncounted import Uncounted
from gradwatch.trace.model import GATHER_OP


class ShardsUpdated(Uncounted, OldGraph):
    name = "shards_updated"
    remedies = ("detach_loss", "reorder_steps")

    def applies(self) -> bool:
        return self.story.write_op == GATHER_OP
