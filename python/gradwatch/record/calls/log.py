"""The log of the calls that made autograd nodes.

Entries are kept on the nodes.
Each thread also lists its results weakly, since those are the only way back into a live graph.
"""

import threading
from collections import deque
from weakref import ref

from torch import Tensor

from gradwatch.record.calls import storages
from gradwatch.record.calls.entries import EDGES, ENTRY, RESULT, Entry
from gradwatch.record.calls.storages import Storage
from gradwatch.record.torch import modes, nodes, tensors
from gradwatch.record.torch.nodes import RealNode
from gradwatch.record.watches import clock
from gradwatch.record.weak import WeakBag
from gradwatch.trace.model import Call

_SHORT = 256


class Results(list[tuple[ref[Tensor], int]]):
    """Weak references to tensors, each with the version that it had."""

    _limit = _SHORT

    def add(self, tensor: Tensor, version: int) -> None:
        self.append((ref(tensor), version))
        if len(self) > self._limit:
            latest = {id(result): item for item in self if (result := item[0]()) is not None}
            self[:] = latest.values()
            self._limit = 2 * len(self) + _SHORT

    def alive(self) -> list[tuple[Tensor, int, RealNode]]:
        return [
            (tensor, version, real)
            for reference, version in self
            if (tensor := reference()) is not None
            and (real := nodes.as_it_stands(tensor, version)) is not None
        ]


class ThreadLog:
    def __init__(self) -> None:
        self.results = Results()
        """Those whose graphs have not been searched for saved tensors."""
        self.searched_at = self.last_pass_at = 0
        self.has_unseen_calls = False
        """Nodes were made from tensors that no entry names."""
        self.unseen: deque[Entry] = deque(maxlen=1024)
        """Entries whose nodes may lie under no result: those of compiled regions, of backward
        passes, and of calls that have tangents or rebuild a view's node."""
        self.passes = 0
        """How many it is running."""
        self.step: Call | None = None
        self.compiled: Call | None = None
        self.explained: str | None = None
        """The error last explained, which may yet pass through enclosing calls."""
        threads.add(self)

    def add_results(self, entry: Entry, results: list[Tensor]) -> list[RealNode]:
        """Log the tensors that a call made or wrote, and return their nodes."""
        is_one_of_many = len(entry.call.results) > 1
        if modes.is_transforming():
            results = [layer for tensor in results for layer in tensors.layers(tensor)]
        if nodes.are_tangents_made():
            self.add_unseen(entry)
        roots = []
        for tensor in results:
            if (real := nodes.of(tensor)) is not None:
                self.add_node(entry, real, tensors.address(tensor) if is_one_of_many else 0)
                self.results.add(tensor, tensor._version)
                roots.append(real)
            # A write to a view gives its base a node, and the view's own may be dropped.
            if (whole := tensor._base) is not None and (below := nodes.of(whole)) is not None:
                is_own = below.metadata.setdefault(ENTRY, entry) is entry
                if is_own and nodes.hides_saves(below):
                    self.add_node(entry, below)
                    self.results.add(whole, 0)
                    roots.append(below)
        return roots

    @staticmethod
    def add_node(entry: Entry, real: RealNode, address: int = 0) -> None:
        metadata = real.metadata
        if metadata.setdefault(ENTRY, entry) is entry:
            metadata[RESULT] = 0 if RESULT in metadata else address
            metadata[EDGES] = real.next_functions

    def add_unseen(self, entry: Entry) -> None:
        self.unseen.append(entry)
        self.has_unseen_calls = True

    def take_results(self) -> Results:
        taken, self.results = self.results, Results()
        self.searched_at = next(clock)
        return taken


threads: WeakBag[ThreadLog] = WeakBag()


class _Here(threading.local):
    def __init__(self) -> None:
        self.log = ThreadLog()


here = _Here()


def mark_used(entry: Entry, operands: list[Tensor], fresh: list[Tensor]) -> bool:
    """Returns whether the call may have saved memory that can change with no call at all."""
    call, searched_at, known = entry.call, here.log.searched_at, storages.known
    is_exposed = modes.is_transforming()
    used = entry.used = []
    taken = operands + fresh
    for tensor, address in zip(taken, tensors.tensor_addresses(taken)):  # noqa: B905
        storage = known.get(address)
        if storage is None and tensor.is_leaf:
            storage = storages.track(tensor, address)
        if storage is not None and address not in call.statistics:
            used.append(storage)
            if storage.used <= searched_at or storage.used == storage.tracked_at:
                storage.look_for_outside_access()
            storage.used = call.time
            is_exposed = is_exposed or storage.exported or storage.is_gradient
    return is_exposed


def has_unsearched_results() -> bool:
    return any(log.results for log in threads.members())


def may_be_saved(storage: Storage, tensor: Tensor) -> bool:
    """Whether a node that is only logged could be holding this memory."""
    for log in threads.members() if len(threads) > 1 else (here.log,):
        is_used = storage.used > log.searched_at or log.has_unseen_calls or not storage.address
        if is_used and log.results:
            return not tensors.is_sole_holder(tensor)
    return False
