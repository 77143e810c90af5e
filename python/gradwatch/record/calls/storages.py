"""What is known of each live storage, which views, `detach()` and `.data` all share."""

import weakref
from collections.abc import Hashable, Iterator
from operator import attrgetter
from typing import Any

from torch import Tensor

from gradwatch.record.calls.entries import maker
from gradwatch.record.torch import nodes, tensors
from gradwatch.record.watches import clock
from gradwatch.record.weak import WeakBag, forgetting
from gradwatch.trace.cuts import Gap
from gradwatch.trace.model import Alias, Call, Memory, Verdict, Write, blank
from gradwatch.trace.nans import Source

MOST_ALIASES = 16
MOST_WRITES = 16
MOST_WRITES_WITH_SAVES_WAITING = 4096
_op = attrgetter("op")


class Storage(weakref.ref[Any]):
    """A weak reference to a storage, with its history. Most never need a `Memory` record."""

    __hash__ = object.__hash__
    __eq__ = object.__eq__

    address = 0
    links_aliases = False
    """Every tensor on this memory has this storage, which is not so for sparse or jagged ones."""
    tracked_at = 0
    cleared_at = 0
    """When it was last seen that the saves on it can be left in the log."""
    origin: Call | None = None
    used = 0
    """When a call that may have saved it was logged."""
    exported = False
    """Code outside PyTorch, such as NumPy, can write to it."""
    is_gradient = False
    is_scratch = False
    """It was written through `.data` in the middle of a forward pass, and likely will be again."""
    is_gathered = False
    """FSDP2 empties it and fills it again: see intercept/shards.py."""
    is_reread = False
    """A checkpoint has read it, which leaves no trace in PyTorch's reference counts."""
    counter: Tensor | None = None
    """For a gradient that the user writes to: an empty tensor that shares its counter."""
    aliases: list[Alias] | None = None
    writes: list[Write] | None = None
    saves: WeakBag[Any] | None = None
    """The live saves on it that each write looks at."""
    waiting: WeakBag[Any] | None = None
    """Those that have met so many writes that they wait for backward instead."""
    written_at: dict[Hashable, int]
    """While some wait: when each expression last wrote to it."""
    fate: Verdict | None = None
    """Why its last save ended."""
    memory: Memory | None = None
    marks: dict[int, tuple[Gap, ...]] | None = None
    """The cuts that the values of its tensors came through: see cuts/marks.py."""
    bypasses: tuple[Gap, ...] = ()
    """The writes that gave it values without their graph: see cuts/bypasses.py."""
    nan_source: Source | None = None

    def look_for_outside_access(self) -> None:
        """PyTorch cannot resize memory that it shares with NumPy, a file or another process."""
        if (real := self()) is not None and not real.resizable():
            self.exported = True
        cannot_wait = self.exported or self.is_gradient or self.is_scratch
        self.cleared_at = 0 if cannot_wait else next(clock)

    def mark_exported(self) -> None:
        self.exported, self.cleared_at = True, 0

    def mark_scratch(self) -> None:
        self.is_scratch, self.cleared_at = True, 0

    def describe(self, tensor: Tensor) -> Memory:
        if self.memory is None:
            whole = tensors.base(tensor)
            self.aliases = self.aliases or []
            memory = blank(Memory)
            memory.address, memory.origin, memory.aliases = self.address, self.origin, self.aliases
            memory.shape, memory.dtype = tensors.shape(whole), whole.dtype
            memory.device, self.memory = whole.device, memory
        return self.memory

    def evidence(self, tensor: Tensor) -> Memory:
        """Its record, with its writes. Those point back at it, so not every record gets them."""
        memory = self.describe(tensor)
        if memory.writes is None:
            memory.writes = self.writes = self.writes or []
        return memory

    def claim(self, call: Call) -> None:
        """A call has returned it, and packing it for a hook may have come upon it first."""
        if self.origin is None and self.tracked_at > call.time:
            self.origin = call
            if self.memory:
                self.memory.origin = call

    @property
    def last_write(self) -> Write | None:
        return self.writes[-1] if self.writes else None

    def add_write(self, write: Write) -> None:
        if (writes := self.writes) is None:
            writes = self.writes = []
        writes.append(write)
        del writes[: -MOST_WRITES_WITH_SAVES_WAITING if self.waiting else -MOST_WRITES]

    def add_alias(self, tensor: Tensor, parent: Tensor, call: Call) -> None:
        if self.memory is None and tensor._base is None:
            self.describe(parent)  # a detached part of it no longer knows the whole
        if self.aliases is None:
            self.aliases = []
        version = tensors.version(tensor)
        self.aliases.append(
            Alias(tensors.identity(tensor), tensors.identity(parent), call, version)
        )
        del self.aliases[:-MOST_ALIASES]

    def has_own_counter(self, tensor: Tensor, time: int) -> bool:
        """It came through `.data`, so its versions are not those of the other tensors here."""
        return ".data" in map(_op, self._made_through(tensors.identity(tensor), time))

    def maker_of(self, tensor: Tensor) -> Call | None:
        return next(self._made_through(tensors.identity(tensor), next(clock)), self.origin)

    def alias_chain(self, identity: int, before: int) -> list[Call]:
        """The calls that led from its first tensor to this one, in order."""
        return [*self._made_through(identity, before)][::-1]

    def _made_through(self, identity: int, before: int) -> Iterator[Call]:
        for alias in reversed(self.aliases or ()):
            if alias.tensor == identity and alias.call.time < before:
                yield alias.call
                identity = alias.parent


known: dict[int, Storage] = {}


def of(tensor: Tensor) -> Storage:
    address = tensors.address(tensor)
    return known.get(address) or track(tensor, address)


def of_all(many: list[Tensor]) -> list[Storage]:
    found: list[Any] = [*map(known.get, tensors.tensor_addresses(many))]
    return found if all(found) else [*map(of, many)]


def track(tensor: Tensor, address: int, origin: Call | None = None) -> Storage:
    """Most results of logged calls die untracked. For the others, the node tells of the call."""
    if not address:
        return nowhere()
    storage = Storage(tensors.storage(tensor), forgetting(known, address))
    storage.address, storage.tracked_at, storage.origin = address, next(clock), origin
    storage.links_aliases = not tensors.is_wrapper(tensor) or tensors.is_local_part(address)
    if origin is None and (real := nodes.of(tensors.base(tensor))) is not None:
        storage.used = storage.tracked_at
        entry = maker(real.metadata)
        if entry and address in entry.call.results and address not in entry.call.arguments:
            storage.origin = entry.call
    elif origin is None and tensors.is_local_part(address):
        storage.used = storage.tracked_at
    known[address] = storage
    return storage


def node_of(tensor: Tensor) -> nodes.RealNode:
    """Its own, unless it is a view that has been written since it was made."""
    storage, identity = known.get(tensors.address(tensor)), tensors.identity(tensor)
    aliases = reversed(storage.aliases or ()) if storage else ()
    return nodes.as_it_stands(tensor, next((a.version for a in aliases if a.tensor == identity), 0))


def nowhere() -> Storage:
    """For a tensor that has no storage, such as a sparse one: a reference that is already dead."""
    return Storage(set())


def mark_gradient(tensor: Tensor) -> None:
    storage = of(tensor)
    storage.is_gradient, storage.cleared_at = True, 0


def memory_of(tensor: Tensor) -> Memory:
    return of(tensor).evidence(tensor)
