"""The engine's sums into a `.grad` that the user also writes to, and which so has a history."""

from torch import Tensor

from gradwatch.record.calls.storages import Storage
from gradwatch.record.torch import tensors
from gradwatch.record.weak import WeakBag
from gradwatch.trace.model import ACCUMULATE_OP, Call, Write

_followed: WeakBag[Storage] = WeakBag()


def follow(storage: Storage, gradient: Tensor) -> None:
    if storage.counter is None:
        storage.counter = tensors.counter_of(gradient)
        _followed.add(storage)


def versions() -> dict[Storage, int]:
    """A gradient that a node has saved is left to that save's own polling."""
    if not _followed:
        return {}
    unsaved = (storage for storage in _followed.members() if not storage.saves)
    return {one: tensors.version(one.counter) for one in unsaved if one.counter is not None}


def sums_by(backward: Call, at_start: dict[Storage, int]) -> list[Write]:
    sums = []
    for storage, now in versions().items() if at_start else ():
        if storage in at_start and storage.memory and storage.writes:
            before = max(at_start[storage], storage.writes[-1].after)  # a hook may have written
            if now > before:
                sums.append(Write(backward, ACCUMULATE_OP, storage.memory, before, now))
    return sums
