"""Which saves are copied as a write is about to reach them."""

from torch import Tensor

from gradwatch.record import watches
from gradwatch.record.saves import rescue
from gradwatch.record.saves.live import LiveSave, SharedCopies
from gradwatch.record.torch import ops, tensors
from gradwatch.record.torch.ops import Kind, Op
from gradwatch.trace.model import MOST_HITS, KeptAs, Region

_CHECKED = (KeptAs.CHECKED, KeptAs.GUESSED)


class Copying:
    """The copies that one call needs. Those that its writes do not spoil are dropped after it."""

    def __init__(self, op: Op, time: int, makes_history: bool) -> None:
        self._op, self._time = op, time
        self._makes_history = makes_history and op.kind is not Kind.REBIND
        self._shared: SharedCopies = {}
        self._copied: list[LiveSave] = []

    def before_write(self, saves: list[LiveSave], tensor: Tensor, region: Region) -> None:
        for one in saves:
            if not one.copy and self._needs_copy(one, tensor, region):
                one.keep_copy(self._shared)
                self._copied.append(one)
        if watches.options.keep_going:
            # One that is about to wait for backward will not be told of later writes.
            last_chance = (one for one in saves if one.writes_met == MOST_HITS - 1)
            rescue.hook_before_history_moves(saves if self._makes_history else last_chance)

    def after_write(self) -> None:
        for one in self._copied:
            is_refused = one.save.kept_as in _CHECKED and one.counter is not None and one.is_stale
            is_of_use = watches.options.keep_going or not is_refused
            if not (is_of_use and (one.save.hits or one.waiting_since)):
                one.copy = None

    def _needs_copy(self, one: LiveSave, tensor: Tensor, region: Region) -> bool:
        if self._op.kind is Kind.REBIND:
            return one.save.identity == tensors.identity(tensor) and not one.save.unread
        if one.save.unread and self._op.kind is Kind.NORM:
            return False
        if watches.options.keep_going:
            return True
        return not (one.save.unread or self.will_be_refused(one, tensor)) and one.overlaps(region)

    def will_be_refused(self, one: LiveSave, tensor: Tensor) -> bool:
        """By PyTorch, after this write. In doubt the answer is no, so that it is copied."""
        if one.save.kept_as not in _CHECKED or one.counter is None:
            return False
        if one.is_stale:
            return True
        if ops.may_skip_the_bump(self._op, tensor) or tensors.version(tensor) != one.version:
            return False
        if one.storage.has_own_counter(tensor, self._time):
            return False
        # At version 0, it could still be a `.data` that was taken before the watch.
        is_itself = one.save.identity == tensors.identity(tensors.base(tensor))
        return is_itself or tensor.requires_grad or one.version > 0
