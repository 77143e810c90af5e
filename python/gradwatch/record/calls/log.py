"""The log of the calls that made autograd nodes.

Entries are kept on the nodes.
Each thread also lists its results weakly, since those are the only way back into a live graph.
"""

import sys
import threading
from collections import deque
from collections.abc import Iterator
from itertools import filterfalse
from typing import Protocol
from weakref import getweakrefs, ref

from torch import Tensor

from gradwatch.record import watches
from gradwatch.record.calls import storages
from gradwatch.record.calls.entries import ADDRESS, BELOW, EDGES, ENTRY, Entry
from gradwatch.record.calls.storages import Storage, known
from gradwatch.record.torch import modes, nodes, tensors
from gradwatch.record.torch.nodes import RealNode
from gradwatch.record.weak import WeakBag
from gradwatch.trace.model import Call

_GOLDEN = 0.6180339887


class _Result(ref[Tensor]):
    __slots__ = ()
    __hash__ = object.__hash__


class Results(dict[_Result, int]):
    """Live tensors, oldest first, each with the version that it had. The dead leave at once."""

    __slots__ = ()

    def add(self, tensor: Tensor, version: int) -> None:
        """One that is listed already moves to the end."""
        listed = (one for one in getweakrefs(tensor) if type(one) is _Result and one in self)
        result = next(listed, None) or _Result(tensor, self.pop)
        self.pop(result, None)
        self[result] = version

    def newest_first(self) -> Iterator[tuple[Tensor, int, RealNode]]:
        seen = set()
        for result, version in reversed(self.copy().items()):
            if (tensor := result()) is not None and id(tensor) not in seen:
                seen.add(id(tensor))
                if (real := nodes.as_it_stands(tensor, version)) is not None:
                    yield tensor, version, real

    def alive(self) -> list[tuple[Tensor, int, RealNode]]:
        return [*self.newest_first()][::-1]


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
        self.outermost_pass: Call | None = None
        """The running one that it began from outside any other."""
        self.building: Entry | None = None
        """For the nodes that this pass has made so far, if it has `create_graph`."""
        self.ident = threading.get_ident()
        self.started_by: tuple[Call, int] | None = None
        """For a worker of PyTorch's own: the call that waits for it, and that call's thread."""
        self.step: Call | None = None
        self.chore: Call | None = None
        """Its harmless writes are not listed one by one, since other runs of it go unseen."""
        self.compiled: Call | None = None
        self._explained = "", 0
        """The error last explained, and when. It may yet pass through enclosing calls."""
        threads.add(self)

    def forget_open_calls(self) -> None:
        """An interrupt, or a watch that stops within one, can skip its end."""
        self.step = self.chore = self.compiled = self.outermost_pass = self.building = None
        self.passes = 0

    def note_explained(self, error: BaseException) -> None:
        self._explained = str(error), next(watches.clock)

    def has_explained(self, error: BaseException, within: Call) -> bool:
        message, time = self._explained
        return message == str(error) and time > within.time

    def add_results(self, entry: Entry, results: list[Tensor]) -> list[RealNode]:
        """Log the tensors that a call made or wrote, and return their nodes."""
        if modes.is_transforming() or nodes.are_tangents_made():
            results = [layer for tensor in results for layer in tensors.layers(tensor)]
            self.add_unseen(entry)
        roots, listed = [], self.results
        for tensor in results:
            whole = tensor._base
            if (real := nodes.of(tensor)) is not None:
                metadata = real.metadata
                if metadata.setdefault(ENTRY, entry) is entry and len(entry.call.results) > 1:
                    metadata[ADDRESS] = 0 if ADDRESS in metadata else tensors.address(tensor)
                # One link in eight is enough, at a stride that no loop can fall in with.
                if entry.end * _GOLDEN % 1 < 0.125:
                    metadata[EDGES] = real.next_functions
                listed[_Result(tensor, listed.pop)] = 0 if whole is None else tensor._version
                roots.append(real)
            if whole is not None:
                roots += self._add_base(entry, whole)
        return roots

    def _add_base(self, entry: Entry, whole: Tensor) -> list[RealNode]:
        """A write to a view gives its base a node, and the view's own may be dropped."""
        real = nodes.of(whole)
        if real is None or ENTRY in real.metadata:
            return []
        if not nodes.hides_saves(real):
            real.metadata.setdefault(BELOW, entry)
            return []
        real.metadata.update({ENTRY: entry, EDGES: real.next_functions})
        self.keep_findable(entry)  # a second derivative can lead to the node that it hides
        self.results.add(whole, 0)
        return [real]

    def keep_findable(self, entry: Entry) -> None:
        """For one whose nodes may be met by another way than through its results."""
        self.unseen.append(entry)

    def add_unseen(self, entry: Entry) -> None:
        if entry.end < sys.maxsize:  # one with no bounds would claim every later unwatched node
            self.unseen.append(entry)
        self.has_unseen_calls = True

    def take_results(self) -> Results:
        taken, self.results = self.results, Results()
        self.searched_at = next(watches.clock)
        return taken


threads: WeakBag[ThreadLog] = WeakBag()


class _Here(threading.local):
    def __init__(self) -> None:
        self.log = ThreadLog()


here = _Here()


def mark_used(entry: Entry, operands: list[Tensor], addresses: tuple[int, ...]) -> bool:
    """Returns whether the call's saves must be recorded at once."""
    cannot_wait, used = modes.is_transforming(), addresses
    now = next(watches.clock)  # not the call's own time: its write may have caused a search
    if entry.call.statistics:
        used = (*filterfalse(entry.call.statistics.__contains__, addresses),)
    entry.used = used
    for address in used:
        if address in known:
            storage = known[address]
        elif (operand := operands[addresses.index(address)]).is_leaf:
            storage = storages.track(operand, address)  # no node can tell of its use
        else:
            continue
        if storage.cleared_at <= watches.all_seen_since:
            storage.look_for_outside_access()
            if not storage.cleared_at:
                cannot_wait = True  # and so no search has to find them
                continue
        storage.used = now
    return cannot_wait


def running_nodes_call() -> Call | None:
    """The call that made the node which the engine is running."""
    real = nodes.running_node()
    entry: Entry | None = None if real is None else real.metadata.get(ENTRY)
    return entry.call if entry else None


def waiting_call() -> tuple[Call, int] | None:
    """The call that this thread works for, and the thread that made it.

    A GPU's thread serves all passes, so with two under way there is no telling.
    """
    own = here.log
    if own.started_by or nodes.running_node() is None or own.outermost_pass:
        return own.started_by
    calls = [(call, log.ident) for log in threads.members() if (call := log.outermost_pass)]
    return calls[0] if len(calls) == 1 else None


def building() -> Entry | None:
    """For the nodes that the pass which this thread works for has made so far."""
    own = here.log
    if own.outermost_pass or nodes.running_node() is None:
        return own.building
    entries = [entry for log in threads.members() if (entry := log.building)]
    # Numbers are per thread, so those of the caller's say nothing about a GPU's.
    return Entry(entries[0].call, 0, sys.maxsize, entries[0].hooked) if len(entries) == 1 else None


class Deferring(Protocol):
    def make_live(self) -> None: ...


deferred: WeakBag[Deferring] = WeakBag()
"""The checkpoints that will read tensors again, and have no live saves for them yet."""


def defer(one: Deferring) -> None:
    deferred.add(one)


def end_deferring(one: Deferring) -> None:
    deferred.discard(one)


def make_deferred_live() -> None:
    for one in deferred.members() if deferred else ():
        one.make_live()


def has_unsearched_results() -> bool:
    if deferred:
        return True
    logs = threads.members() if len(threads) > 1 else None
    return any(log.results for log in logs) if logs else bool(here.log.results)


def may_be_saved(storage: Storage, tensor: Tensor) -> bool:
    """Whether a node that is only logged could be holding this memory."""
    if deferred and storage.is_reread:
        return True
    for log in threads.members() if len(threads) > 1 else (here.log,):
        is_used = (
            storage.used > log.searched_at or log.has_unseen_calls or not storage.links_aliases
        )
        if is_used and log.results:
            return not (storage.links_aliases and tensors.is_sole_holder(tensor))
    return False
