"""One record for each live storage."""

import weakref
from typing import Any

from torch import Tensor

from gradwatch.record import internals
from gradwatch.trace.model import Alias, Call, Memory, Region

MOST_ALIASES = 16


class _Handle(weakref.ref[Any]):
    """A weak reference to a storage. One to a tensor would break `torch.utils.swap_tensors`."""

    __slots__ = ("address",)
    address: int


known: dict[int, Memory] = {}


def _forget(handle: _Handle) -> None:
    memory = known.pop(handle.address, None)
    if memory and memory.readers is None:  # a stale one's history is still of use to its report
        memory.writes = None  # they point back at it


def of(tensor: Tensor) -> Memory:
    address = internals.address(tensor)
    return known.get(address) or create(tensor, address)


def create(tensor: Tensor, address: int) -> Memory:
    if not address:
        return Memory(0, shape_of(tensor), tensor.dtype, tensor.device)
    handle = _Handle(internals.unwrap(tensor).untyped_storage(), _forget)
    handle.address = address
    whole = internals.base(tensor)
    memory = known[address] = Memory(address, shape_of(whole), whole.dtype, whole.device, handle)
    return memory


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    return () if tensor.is_nested else internals.shape(tensor)


def region_of(tensor: Tensor) -> Region:
    try:
        tensor = internals.unwrap(tensor)
        offset: Any = tensor.storage_offset()
        return Region(offset, internals.shape(tensor), tensor.stride(), tensor.dtype)
    except RuntimeError:  # not strided
        return Region(0, shape_of(tensor), (), tensor.dtype)


def add_alias(memory: Memory, tensor: Tensor, parent: Tensor, call: Call) -> None:
    alias = Alias(internals.identity(tensor), internals.identity(parent), call)
    if memory.aliases is None:
        memory.aliases = [alias]
    else:
        memory.aliases.append(alias)
        del memory.aliases[:-MOST_ALIASES]


def alias_chain(memory: Memory, identity: int, before: int) -> list[Call]:
    """The calls that led from the memory's first tensor to this one, in order."""
    chain = []
    for alias in reversed(memory.aliases or ()):
        if alias.tensor == identity and alias.call.time < before:
            chain.append(alias.call)
            identity = alias.parent
    return chain[::-1]
