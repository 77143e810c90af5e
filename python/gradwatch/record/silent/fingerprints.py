"""Reading saved values in place: fingerprints, overlap and the values themselves."""

import ctypes
import math
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from gradwatch.record.silent import digests
from gradwatch.record.torch import modes, tensors
from gradwatch.trace.model import Region

MOST_VALUES = 16
_GATHER_BYTES = 1 << 16
_MOST_OVERLAP_WORK: Any = 1000
_NUMPY_FLOATS = {torch.float16: np.float16, torch.float32: np.float32, torch.float64: np.float64}


class Fingerprint(NamedTuple):
    order: list[int]
    """The order in which dimensions were read, so that a new layout can be compared."""
    value: int | Tensor
    signs: int | Tensor | None = None
    """Of which entries are positive, for a node that reads nothing else."""
    block: tuple[Region, int, int] | None = None
    """A region with no gaps in the CPU's memory, with its first byte and its length."""


def byte_count(region: Region) -> int:
    return math.prod(region.shape) * int(region.dtype.itemsize)


def extent(region: Region) -> int:
    """The number of elements from the region's first to its last."""
    return 1 + sum(
        (size - 1) * step for size, step in zip(region.shape, region.stride, strict=True)
    )


def footprint(region: Region) -> tuple[int, int, int]:
    """Its start, its size and its reach, which tells a square's first row from its first column."""
    return region.offset, byte_count(region), extent(region) if _is_strided(region) else 0


def _is_strided(region: Region) -> bool:
    sizes = (region.offset, *region.shape, *region.stride)
    return len(region.shape) == len(region.stride) and set(map(type, sizes)) == {int}


def is_readable(storage: Any, region: Region) -> bool:
    """Whether the storage lives, and still holds the whole region."""
    if storage is None or region.local or not _is_strided(region) or 0 in region.shape:
        return False
    try:
        end = (region.offset + extent(region)) * region.dtype.itemsize
        return bool(end <= storage.nbytes() and storage.data_ptr())
    except RuntimeError:  # a wrapper subclass has no data of its own
        return False


def as_tensor(storage: Any, region: Region) -> torch.Tensor:
    blank = torch.empty(0, dtype=region.dtype, device=storage.device)
    tensors.set_storage(blank, storage, region.offset, region.shape, region.stride)
    return blank


def _as_array(pointer: int, region: Region) -> np.ndarray[Any, Any]:
    # Tensor.numpy() would mark the storage as not resizable, which the user's program can notice.
    size = region.dtype.itemsize
    interface = {
        "version": 3,
        "data": (pointer + region.offset * size, True),
        "typestr": f"<u{size}" if size <= 8 else f"|V{size}",
        "shape": tuple(region.shape),
        "strides": tuple(step * size for step in region.stride),
    }
    return np.asarray(_Foreign(interface))


class _Foreign:
    def __init__(self, interface: dict[str, Any]) -> None:
        self.__array_interface__ = interface


def take(storage: Any, region: Region, signs: bool = False) -> Fingerprint | None:
    region = region.local or region
    if not is_readable(storage, region):
        return None
    order, length = _layout(region)
    if storage.device.type != "cpu":
        digest = _digest(storage, region, order)
        of_signs = _digest(storage, region, order, signs=True) if signs else None
        return None if digest is None else Fingerprint(order, digest, of_signs)
    hashed_signs = _hash_signs(storage.data_ptr(), region, order) if signs else None
    if length:
        start = region.offset * region.dtype.itemsize
        value = _hash_block(storage.data_ptr() + start, length)
        return Fingerprint(order, value, hashed_signs, (region, start, length))
    return Fingerprint(order, _hash(storage.data_ptr(), region, order), hashed_signs)


def compare(then: Fingerprint | None, storage: Any, region: Region) -> bool | Tensor | None:
    """Whether the values have changed since, or None if that cannot be told.

    A GPU's answer stays there as a tensor, which makes the host wait when it is read.
    """
    region = region.local or region
    if then and then.block and then.block[0] is region and storage is not None:
        _, start, length = then.block
        fits = start + length <= storage.nbytes()
        return _hash_block(storage.data_ptr() + start, length) != then.value if fits else None
    if then is None or not is_readable(storage, region):
        return None
    if len(then.order) != len(region.shape):
        return True
    if isinstance(then.value, Tensor):
        return _differs_on_device(then.value, _digest(storage, region, then.order))
    if storage.device.type == "cpu":
        return _hash(storage.data_ptr(), region, then.order) != then.value
    with modes.unobserved():  # it has moved to a GPU since
        copy = as_tensor(storage, region).cpu()
        return _hash(copy.data_ptr(), tensors.region(copy), then.order) != then.value


def awaited(answer: bool | Tensor | None) -> bool | None:
    if not isinstance(answer, Tensor):
        return answer
    with modes.unobserved():
        return bool(answer)


def differs(then: Fingerprint | None, storage: Any, region: Region) -> bool | None:
    return awaited(compare(then, storage, region))


def has_same_signs(then: Fingerprint | None, storage: Any, region: Region) -> bool:
    region = region.local or region
    if then is None or then.signs is None or not is_readable(storage, region):
        return False
    if len(then.order) != len(region.shape):
        return False
    if isinstance(then.signs, Tensor):
        now = _digest(storage, region, then.order, signs=True)
        return awaited(_differs_on_device(then.signs, now)) is False
    on_cpu = storage.device.type == "cpu"
    return on_cpu and _hash_signs(storage.data_ptr(), region, then.order) == then.signs


def _digest(storage: Any, region: Region, order: list[int], signs: bool = False) -> Tensor | None:
    with modes.unobserved(), suppress(torch.OutOfMemoryError):
        values = as_tensor(storage, region).permute(order)
        return digests.of(values <= 0 if signs else values)
    return None


def _differs_on_device(then: Tensor, now: Tensor | None) -> Tensor | None:
    with modes.unobserved():
        return None if now is None else now != then.to(now.device)


@lru_cache(maxsize=256)
def _layout(region: Region) -> tuple[list[int], int]:
    """Its dimensions as they lie in memory, and its length without gaps in that order."""
    order = sorted(range(len(region.shape)), key=region.stride.__getitem__, reverse=True)
    return order, _length_without_gaps(region, order)


def _length_without_gaps(region: Region, order: list[int]) -> int:
    """In bytes, or 0 if it has gaps when it is read in that order."""
    count = 1
    for dim in reversed(order):
        if region.shape[dim] != 1 and region.stride[dim] != count:
            return 0
        count *= region.shape[dim]
    return count * int(region.dtype.itemsize)


def _hash_block(pointer: int, length: int) -> int:
    return xxhash.xxh3_64_intdigest((ctypes.c_char * length).from_address(pointer))


def _hash(pointer: int, region: Region, order: list[int]) -> int:
    if length := _length_without_gaps(region, order):
        return _hash_block(pointer + region.offset * region.dtype.itemsize, length)
    return _hash_pieces(_pieces(pointer, region, order))


def _hash_signs(pointer: int, region: Region, order: list[int]) -> int | None:
    kind = _NUMPY_FLOATS.get(region.dtype)
    pieces = _pieces(pointer, region, order)
    return _hash_pieces(piece.view(kind) <= 0 for piece in pieces) if kind else None


def _pieces(pointer: int, region: Region, order: list[int]) -> Iterator[np.ndarray[Any, Any]]:
    array = _as_array(pointer, region).transpose(order)
    flags: Any = ["external_loop", "buffered"]
    return map(np.asarray, np.nditer(array, flags, order="C", buffersize=_GATHER_BYTES))


def _hash_pieces(pieces: Iterator[np.ndarray[Any, Any]]) -> int:
    hasher = xxhash.xxh3_64()
    for piece in pieces:
        hasher.update(piece.tobytes())
    return hasher.intdigest()


def overlap(first: Region, second: Region) -> bool:
    """Whether two regions of one memory share an element. True if that is too hard to tell."""
    first, second = first.local or first, second.local or second
    return not (_is_strided(first) and _is_strided(second)) or _share_an_element(first, second)


@lru_cache(maxsize=1024)
def _share_an_element(first: Region, second: Region) -> bool:
    if first.dtype is second.dtype and (
        first.offset + extent(first) <= second.offset
        or second.offset + extent(second) <= first.offset
    ):
        return False
    nowhere = 1 << 12  # only addresses are compared
    try:
        return np.shares_memory(
            _as_array(nowhere, first), _as_array(nowhere, second), max_work=_MOST_OVERLAP_WORK
        )
    except (RuntimeError, ValueError):
        return True


def values(storage: Any, region: Region) -> Any:
    """The values of a tiny region as nested lists, or else None."""
    if not is_readable(storage, region) or math.prod(region.shape) > MOST_VALUES:
        return None
    with modes.unobserved():
        return as_tensor(storage, region).tolist()
