"""Copies of saved values from before a write, each on its tensor's own device."""

from typing import Any
from weakref import ref

import torch
from torch import Tensor

from gradwatch.record import watches
from gradwatch.record.silent import fingerprints
from gradwatch.record.silent.digests import BITS
from gradwatch.record.torch import modes
from gradwatch.trace.harm import Unmeasured
from gradwatch.trace.model import Region
from gradwatch.trace.recording import Recording


class Copy:
    __slots__ = ("__weakref__", "compact", "size", "values")

    def __init__(self, compact: Tensor, shape: tuple[int, ...]) -> None:
        self.compact, self.size = compact, compact.nbytes
        self.values = compact if compact.shape == shape else compact.expand(shape)

    def differs(self, storage: Any, region: Region) -> bool | None:
        """Bit for bit, so that a NaN equals itself. None if the memory cannot be read."""
        if not fingerprints.is_readable(storage, region):
            return None
        if not self.fits(storage, region):
            return True
        with modes.unobserved():
            now, bits = fingerprints.as_tensor(storage, region), BITS.get(region.dtype.itemsize)
            return not torch.equal(*(t.view(bits) if bits else t for t in (now, self.values)))

    def fits(self, storage: Any, region: Region) -> bool:
        """Not so once `.data =` has given the tensor another form."""
        old = self.values
        is_alike = (old.shape, old.dtype) == (region.shape, region.dtype)
        return is_alike and storage is not None and old.device == storage.device


class _Ledger:
    """The bytes that live copies hold. No Python code runs when one dies."""

    def __init__(self) -> None:
        self._sizes: dict[ref[Copy], int] = {}
        self._dead: list[ref[Copy]] = []
        self._total = 0

    def add(self, copy: Copy) -> None:
        if ref(copy) not in self._sizes:
            self._sizes[ref(copy, self._dead.append)] = copy.size
            self._total += copy.size

    def total(self) -> int:
        while self._dead:
            self._total -= self._sizes.pop(self._dead.pop())
        return self._total


_ledger = _Ledger()
_used_by: dict[ref[Recording], _Ledger] = {}
"""A watch counts only its own, since a failed pass can leave a graph alive for good."""


def take(storage: Any, region: Region, share_of_budget: float = 1) -> Copy | Unmeasured:
    if not fingerprints.is_readable(storage, region) or "torch.q" in str(region.dtype):
        return Unmeasured.UNCOPYABLE
    audience, compact = watches.audience(), without_repeats(region)
    size = fingerprints.byte_count(compact)
    budget = max((recording.copy_budget for recording in audience), default=0)
    if _ledger.total() + size > budget * share_of_budget:
        return Unmeasured.BUDGET
    try:
        with torch.inference_mode(False), modes.unobserved():
            copy = Copy(fingerprints.as_tensor(storage, compact).clone(), region.shape)
    except torch.OutOfMemoryError:
        return Unmeasured.BUDGET
    _ledger.add(copy)
    note_memory_held(copy)
    return copy


def note_memory_held(copy: Copy) -> None:
    for recording in watches.audience():
        own = _used_by.setdefault(ref(recording, _used_by.pop), _Ledger())
        own.add(copy)
        recording.most_bytes_copied = max(recording.most_bytes_copied, own.total())


def without_repeats(region: Region) -> Region:
    """An expanded tensor, less its expansion."""
    pairs = zip(region.shape, region.stride, strict=True)
    return region._replace(shape=tuple(size if step else 1 for size, step in pairs))


def read_like(values: Tensor, tensor: Tensor) -> Tensor:
    """A conjugated or negated view holds the bits of its base, and so does a copy of them."""
    values = values.conj() if tensor.is_conj() else values
    return torch._neg_view(values) if tensor.is_neg() else values
