"""A tensor of any size as a few numbers, which are enough to tell whether two tensors agree."""

from functools import lru_cache
from math import sqrt

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradwatch.hosts.cli.repair.runs import Gradient

_SIDE = 3
_NONE = np.zeros(_SIDE * _SIDE)


def sketch(tensor: Tensor | None) -> NDArray[np.float64]:
    """The tensor as a matrix, between two fixed random matrices. None counts as zeros."""
    if tensor is None or tensor.numel() == 0:
        return _NONE
    values = tensor.detach().to_dense().resolve_conj()
    values = (torch.view_as_real(values) if values.is_complex() else values).float()
    matrix = values.reshape(len(values) if values.dim() > 1 else 1, -1)
    left, right = (_projection(size, matrix.device) for size in matrix.shape)
    with torch.autocast(matrix.device.type, enabled=False):
        return np.array((left @ matrix @ right.T).flatten().tolist())


def sketches(tensors: list[Tensor | None]) -> list[Gradient]:
    """Of gradients that are used together."""
    rows = list(map(sketch, tensors))
    norms = (sqrt(row @ row) for row in rows)
    scale = max(filter(np.isfinite, norms), default=0.0)
    return [Gradient(row, scale) for row in rows]


@lru_cache(maxsize=256)
def _projection(size: int, device: torch.device) -> Tensor:
    # A generator of its own leaves the program's random numbers alone.
    values = np.random.default_rng(size).standard_normal((_SIDE, size), dtype=np.float32)
    return (torch.from_numpy(values) / sqrt(_SIDE)).to(device)
