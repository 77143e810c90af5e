"""Telling the values that no gradient is small enough to avoid from those that overflowed.

Run on the side with the least gradient there is, a node still gives such values wherever its slope
is not finite, as at a pole, and nowhere else. The nodes below it have not run yet, and show in the
same way whether a mask or a ReLU drops those entries.
"""

import torch
from torch import Tensor

from gradwatch.record.calls.entries import maker
from gradwatch.record.nans import values
from gradwatch.record.silent import trial
from gradwatch.record.torch import nodes, tensors
from gradwatch.record.torch.nodes import Gradients, RealNode

MOST_NODES = 32


def are_harmless(real: RealNode, given: Gradients) -> bool:
    """Whether the running node has no such slope whose values go far. In doubt, it has."""
    try:
        with torch.no_grad():
            pending = [(real, [one if one is None else _least(one) for one in given])]
            for node, gradients in pending:
                if len(pending) > MOST_NODES or not _can_run_aside(node, gradients):
                    return False
                made = nodes.as_passed_on(node, trial.run(node, gradients))
                for gradient, (below, place) in zip(made, node.next_functions, strict=True):
                    if below and gradient is not None and not values.is_finite(gradient):
                        pending.append((below, _as_given_to(below, place, gradient)))
    except (RuntimeError, TypeError):
        return False
    return True


def _least(gradient: Tensor) -> Tensor:
    """Zeros will not do, since a formula such as `xlogy` takes 0 times infinity for 0."""
    return gradient.sgn() * torch.finfo(gradient.dtype).tiny


def _as_given_to(real: RealNode, place: int, gradient: Tensor) -> list[Tensor | None]:
    dtypes = enumerate(nodes.gradient_dtypes(real))
    return [gradient.to(dtype) if index == place else None for index, dtype in dtypes]


def _can_run_aside(real: RealNode, gradients: Gradients) -> bool:
    """Only one of PyTorch's own formulas, which runs no hook to get at what it saved."""
    if nodes.may_hide_saves(real) or nodes.runs_only_once(real, has_run=True):
        return False
    are_plain = all(tensors.is_plain(one) for one in gradients if one is not None)
    return are_plain and "Backward" in real.name() and not _may_run_a_hook(real)


def _may_run_a_hook(real: RealNode) -> bool:
    if not nodes.PEEKS_AT_SAVED:
        entry = maker(real.metadata)
        return bool(nodes.slots(real)) and (entry is None or entry.hooked)
    return any(any(nodes.unpack_hooks(real, slot)) for slot in nodes.slots(real))
