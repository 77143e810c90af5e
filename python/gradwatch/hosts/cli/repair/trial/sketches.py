"""Gradients as a few numbers each, which are enough to tell whether two runs agree."""

from math import sqrt

import numpy as np
from torch import Tensor

from gradwatch.hosts.cli.repair.runs import Gradient
from gradwatch.record.silent.sketches import sketch


def sketches(tensors: list[Tensor | None]) -> list[Gradient]:
    """Of gradients that are used together."""
    rows = list(map(sketch, tensors))
    norms = (sqrt(row @ row) for row in rows)
    scale = max(filter(np.isfinite, norms), default=0.0)
    return [Gradient(row, scale) for row in rows]
