"""What a checkpointed function reads from outside, which its recomputation will read again."""

import sys
import threading
from typing import Any
from weakref import ref

from torch import Tensor

from gradwatch.record.calls import stacks, storages
from gradwatch.record.saves import live
from gradwatch.record.saves.live import LiveSave
from gradwatch.record.torch import entrances, tensors
from gradwatch.trace.model import CHECKPOINT_OP, Call, KeptAs

_KEY = "gradwatch_checkpoint"


class Checkpoint:
    """The forward pass of a checkpointed function. Its reads are live for as long as it is."""

    def __init__(self, started: int, is_reentrant: bool) -> None:
        self.is_reentrant = is_reentrant
        self.reads: list[LiveSave] = []
        self._started = started
        self._addresses = {0}
        self._taken = 0

    def note_reads(self, call: Call, operands: list[Tensor], targets: list[Tensor]) -> None:
        for tensor in operands:
            storage = storages.of(tensor)
            is_outside = storage.origin is None or storage.origin.time < self._started
            if is_outside and storage.address not in self._addresses:
                self._addresses.add(storage.address)
                if not any(tensor is target for target in targets):
                    self.reads.append(live.begin("input", tensor, call, KeptAs.REREAD))

    def take_reads(self, node_number: int) -> list[tuple[int, ref[LiveSave]]]:
        """The new ones, for the record of the next node to carry."""
        new, self._taken = self.reads[self._taken :], len(self.reads)
        return [(node_number, ref(one)) for one in new]


reentrant: dict[int, Checkpoint] = {}
"""The one that each thread is in. It has a single node, which carries all that it read."""


def enclosing(pack: Any, call: Call) -> Checkpoint | None:
    """The checkpoint that a call is in, given the pack hook that it runs under."""
    if found := reentrant.get(threading.get_ident()):
        return found
    if not entrances.is_checkpoint_pack(pack):
        return None
    # PyTorch holds the hook until the last tensor that it packed is freed.
    found = vars(pack).get(_KEY)
    if found is None:
        found = vars(pack)[_KEY] = _open(call)
    return found


def _open(first_call: Call) -> Checkpoint:
    """A non-reentrant checkpoint has no node, yet checks the versions of its arguments."""
    checkpoint = Checkpoint(first_call.time, is_reentrant=False)
    if found := entrances.enclosing_checkpoint(sys._getframe(1)):
        call = stacks.capture(CHECKPOINT_OP, found[0])
        call.time, call.arguments = first_call.time - 1, tensors.addresses(found[1])
        for tensor in (value for value in found[1] if isinstance(value, Tensor)):
            checkpoint.reads.append(live.begin("input", tensor, call, KeptAs.GUESSED, unread=True))
    return checkpoint
