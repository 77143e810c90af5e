"""Reading saved values in place: fingerprints, overlap and printed values."""

import ctypes
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from gradwatch.record import internals
from gradwatch.trace.model import Memory, Region, Save

MOST_PRINTED_VALUES = 16
_GATHER_BYTES = 1 << 16
_MOST_OVERLAP_WORK: Any = 1000
_NUMPY_FLOATS = {torch.float16: np.float16, torch.float32: np.float32, torch.float64: np.float64}


class Digest(NamedTuple):
    order: list[int]
    """The order in which dimensions were read, so that a new layout can be compared."""
    value: int
    signs: int | None = None
    """Of which entries are positive, for a node that reads nothing else."""


def byte_count(region: Region) -> int:
    return math.prod(region.shape) * int(region.dtype.itemsize)


def _extent(region: Region) -> int:
    """The number of elements from the region's first to its last."""
    return 1 + sum(
        (size - 1) * step for size, step in zip(region.shape, region.stride, strict=True)
    )


def _is_strided(region: Region) -> bool:
    sizes = (region.offset, *region.shape, *region.stride)
    return len(region.shape) == len(region.stride) and all(type(size) is int for size in sizes)


def _storage(memory: Memory, region: Region) -> Any:
    """The live storage, if it still holds the whole region."""
    storage = memory.handle and memory.handle()
    if storage is None or not _is_strided(region) or storage.device.type == "meta":
        return None
    if 0 in region.shape or (region.offset + _extent(region)) * region.dtype.itemsize > len(
        storage
    ):
        return None
    try:
        return storage if storage.data_ptr() else None
    except RuntimeError:  # a wrapper subclass has no data of its own
        return None


def _as_tensor(storage: Any, region: Region) -> torch.Tensor:
    blank = torch.empty(0, dtype=region.dtype, device=storage.device)
    internals.set_storage(blank, storage, region.offset, region.shape, region.stride)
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


def digest(save: Save, any_device: bool = False) -> Digest | None:
    """A fingerprint of the saved values. Other devices than the CPU cost a copy and a wait."""
    region = save.region
    storage = _storage(save.memory, region)
    if storage is None:
        return None
    if save.digest:
        order, any_device = save.digest.order, True
    else:
        order = sorted(range(len(region.shape)), key=lambda dim: -region.stride[dim])
    if len(order) != len(region.shape):
        return Digest(order, 0)
    if storage.device.type == "cpu":
        pointer = storage.data_ptr()
        signs = _hash_signs(pointer, region, order) if save.signs_only and not save.digest else None
        return Digest(order, _hash(pointer, region, order), signs)
    if not any_device:
        return None
    with internals.unobserved():
        copy = _as_tensor(storage, region).cpu()
        copied = Region(0, copy.shape, copy.stride(), copy.dtype)
        return Digest(order, _hash(copy.data_ptr(), copied, order))


def _hash(pointer: int, region: Region, order: list[int]) -> int:
    count = 1
    for dim in reversed(order):
        if region.shape[dim] != 1 and region.stride[dim] != count:
            break
        count *= region.shape[dim]
    else:
        size = region.dtype.itemsize
        block = (ctypes.c_char * (count * size)).from_address(pointer + region.offset * size)
        return xxhash.xxh3_64_intdigest(block)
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


def has_changed(save: Save) -> bool | None:
    """Whether the values differ from those saved, or None if that cannot be told."""
    now = digest(save) if save.digest else None
    return None if now is None else bool(now.value != save.digest.value)


def has_same_signs(save: Save) -> bool:
    then = save.digest
    storage = _storage(save.memory, save.region) if then and then.signs is not None else None
    if storage is None or storage.device.type != "cpu" or len(then.order) != len(save.region.shape):
        return False
    return bool(_hash_signs(storage.data_ptr(), save.region, then.order) == then.signs)


def overlap(first: Region, second: Region) -> bool:
    """Whether two regions of one memory share an element. True if that is too hard to tell."""
    if not (_is_strided(first) and _is_strided(second)):
        return True
    if first.dtype is second.dtype and (
        first.offset + _extent(first) <= second.offset
        or second.offset + _extent(second) <= first.offset
    ):
        return False
    nowhere = 1 << 12  # only addresses are compared
    try:
        return np.shares_memory(
            _as_array(nowhere, first), _as_array(nowhere, second), max_work=_MOST_OVERLAP_WORK
        )
    except (RuntimeError, ValueError):
        return True


def is_exposed(memory: Memory) -> bool:
    """Whether code outside PyTorch, such as NumPy, can write to it."""
    storage = memory.handle and memory.handle()
    return storage is not None and not storage.resizable()


def all_private(tensors: list[torch.Tensor]) -> bool:
    """Whether they are ordinary tensors, none of them on exposed memory."""
    try:
        for tensor in tensors:
            if not tensor.untyped_storage().resizable():
                return False
    except RuntimeError:
        return False
    return True


def printed(save: Save) -> str | None:
    storage = _storage(save.memory, save.region)
    if storage is None or math.prod(save.region.shape) > MOST_PRINTED_VALUES:
        return None
    with internals.unobserved():
        return _print(_as_tensor(storage, save.region).tolist())


def _print(value: Any) -> str:
    if isinstance(value, list):
        return "[" + ", ".join(map(_print, value)) + "]"
    return f"{value:.4g}" if isinstance(value, float | complex) else str(value)
