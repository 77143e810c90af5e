"""Fingerprints that are computed and kept on a GPU, so that taking one never waits for it."""

import torch
from torch import Tensor

BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
"""The integer type of each size in bytes."""
_PIECE = 1 << 21
"""In elements. It bounds the memory that a digest takes beside the tensor."""
_ODD = (0x1E3779B97F4A7C15, 0x3F58476D1CE4E5B9)


def of(values: Tensor) -> Tensor:
    """One integer. Each element is mixed with its place, since a plain sum misses a shuffle."""
    flat = values.reshape(-1).contiguous()
    bits = flat.view(BITS.get(flat.element_size(), torch.int64))
    total = bits.new_zeros((), dtype=torch.int64)
    for start in range(0, len(bits), _PIECE):
        piece = bits[start : start + _PIECE]
        mixed = (
            torch.arange(start, start + len(piece), device=bits.device).mul_(_ODD[0]).add_(piece)
        )
        for factor in _ODD:
            mixed.bitwise_xor_(mixed >> 31).mul_(factor)
        total += mixed.sum()
    return total
