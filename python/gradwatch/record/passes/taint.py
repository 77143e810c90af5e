"""Following changed values through the calls that Python code makes within a backward pass."""

from torch import Tensor

from gradwatch.record.calls import storages
from gradwatch.record.calls.storages import Storage
from gradwatch.record.saves.live import LiveSave
from gradwatch.record.torch import tensors
from gradwatch.record.torch.nodes import Gradients
from gradwatch.trace.model import KeptAs


class Taint:
    def __init__(self) -> None:
        self.causes: dict[Storage, LiveSave] = {}
        """Changed memory that may be read again in this pass, and all made from it."""
        self.saves: set[LiveSave] = set()
        """Those that it started from."""
        self._kept: set[Storage] = set()
        """What a custom node kept for itself. A recomputation may read the same memory."""
        self._excused: set[LiveSave] = set()
        """Where two causes meet, one of these gives way, or it would hide the other."""
        self._out_of_sight: set[Storage] = set()
        """Those whose values went on as numbers or an array, and so may be in any gradient."""
        self._of_call: LiveSave | None = None
        self._rereads: list[LiveSave] = []
        """Those of the function that is being recomputed."""

    def add(self, one: LiveSave, is_excused: bool = False) -> None:
        if is_excused:
            self._excused.add(one)
        if one.save.kept_as is KeptAs.REREAD:
            self.causes[one.storage] = one
        else:
            self.causes.setdefault(one.storage, one)
            self._kept.add(one.storage)
        self.saves.add(one)

    def before_call(self, read: list[Tensor], rereads: list[LiveSave]) -> Storage | None:
        """Returns the changed memory that the call reads, if a node kept it.

        A read may do harm only if something comes of it, so it is followed to the call's results.
        """
        self._rereads = rereads
        held = [*filter(None, map(storages.known.get, tensors.addresses(read)))]
        causes = filter(None, map(self._cause_in, held))
        self._of_call = min(causes, key=self._rank, default=None)
        return next(filter(self._kept.__contains__, held), None)

    def _cause_in(self, storage: Storage | None) -> LiveSave | None:
        """A recomputation that refills it may have put back all that was changed."""
        cause = self.causes.get(storage) if storage else None
        if not (cause and cause.refills and cause.storage is storage):
            return cause
        own = (one for one in self._rereads if one.storage is storage)
        return next(filter(LiveSave.is_spoiled, own), None)

    def _rank(self, one: LiveSave) -> tuple[bool, bool]:
        return one.save.kept_as is not KeptAs.REREAD, one in self._excused

    def after_call(self, made: list[Tensor]) -> None:
        if cause := self._of_call:
            if cause.storage in self._kept and not (made and all(tensors.tensor_addresses(made))):
                self._out_of_sight.add(cause.storage)
            for storage in storages.of_all(made):
                self.causes[storage] = min(self.causes.get(storage, cause), cause, key=self._rank)

    def reread_behind(self, again: LiveSave) -> LiveSave | None:
        """The changed input from which a recomputation made what it has just saved."""
        cause, call = self._cause_in(again.storage), again.save.call
        if cause is None and call and again.storage.address not in call.arguments:
            cause = self._of_call
        return cause if cause and cause.save.kept_as is KeptAs.REREAD else None

    def has_reached(self, grads: Gradients, source: Storage) -> bool:
        returned = [*filter(None, map(storages.known.get, tensors.addresses(grads)))]
        causes = filter(None, map(self.causes.get, returned))
        may_have = source in returned or source in self._out_of_sight
        return may_have or any(cause.storage is source for cause in causes)
