"""A tensor of any size as a few numbers, which are enough to tell whether two tensors agree."""

from functools import lru_cache
from math import sqrt

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradwatch.record.torch import modes, tensors

Sketch = NDArray[np.float64]

_SIDE = 3
_NONE = np.zeros(_SIDE * _SIDE)


def sketch(tensor: Tensor | None) -> Sketch:
    """The tensor as a matrix, between two fixed random matrices. None counts as zeros."""
    if tensor is None or tensor.numel() == 0:
        return _NONE
    values = tensor.detach().to_dense().resolve_conj()
    values = (torch.view_as_real(values) if values.is_complex() else values).float()
    matrix = values.reshape(len(values) if values.dim() > 1 else 1, -1)
    left, right = (_projection(size, matrix.device) for size in matrix.shape)
    with torch.autocast(matrix.device.type, enabled=False):
        return np.array((left @ matrix @ right.T).flatten().tolist())


def sketches_of(values: list[Tensor]) -> list[Sketch]:
    """Unseen by the user's modes. A tensor with no plain data of its own counts as zeros."""
    with modes.unobserved():
        return [sketch(tensor if _is_plain(tensor) else None) for tensor in values]


def _is_plain(tensor: Tensor) -> bool:
    is_special = tensor.is_meta or tensor.is_nested or tensor.is_quantized
    is_wrapped = tensors.is_wrapper(tensor) or tensors.unwrap(tensor) is not tensor
    is_strided = tensor.layout is torch.strided
    return is_strided and not (is_special or is_wrapped or tensors.is_emptied(tensor))


def agree(first: list[Sketch] | None, second: list[Sketch], tolerance: float) -> bool:
    """Relatively, and as far as both lists go. Two that are not finite cannot be told apart."""
    pairs = zip(first or (), second, strict=False)
    return first is not None and all(_is_near(*pair, tolerance) for pair in pairs)


def _is_near(one: Sketch, other: Sketch, tolerance: float) -> bool:
    finite = np.isfinite(one).all(), np.isfinite(other).all()
    if not all(finite):
        return not any(finite)
    return bool(np.linalg.norm(one - other) <= tolerance * np.linalg.norm(one))


@lru_cache(maxsize=256)
def _projection(size: int, device: torch.device) -> Tensor:
    # A generator of its own leaves the program's random numbers alone.
    values = np.random.default_rng(size).standard_normal((_SIDE, size), dtype=np.float32)
    return (torch.from_numpy(values) / sqrt(_SIDE)).to(device)
