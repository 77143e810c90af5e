"""Whether a node's gradient depends on a saved tensor's values at all.

Nodes save tensors that they use only for a shape, or only for a gradient that this pass skips.
So the node is run on the side, as it is and with other values in the tensor's place.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from gradwatch.record.silent import fingerprints
from gradwatch.record.torch import modes, nodes, tensors
from gradwatch.record.torch.nodes import RealNode
from gradwatch.trace.model import Save

Probe = Callable[[Tensor, Tensor], Tensor]
"""Makes other values from the present ones, and from noise between 0 and 1."""
MOST_THRESHOLDS = 4
_NEAR = 1e-3
_ROUNDING = 1e-5


class _Disturb(modes.DispatchMode):
    """Hands every op a probe's values in the place of the saved tensor."""

    def __init__(self, save: Save, probe: Probe | None) -> None:
        super().__init__()
        self._save = save
        self._probe = probe
        self.is_passed = False
        self.thresholds: list[float] = []
        """The numbers that ops were given with it, such as the bounds of a clamp."""

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(self._is_saved, tensors.among((*args, *(kwargs or {}).values())))):
            self.is_passed = True
            self.thresholds += [value for value in args if type(value) in (int, float)]
        args, kwargs = tree_map_only(Tensor, self._swap, (args, kwargs or {}))
        return function(*args, **kwargs)

    def _is_saved(self, tensor: Tensor) -> bool:
        on_memory = tensors.address(tensor) == self._save.memory.address
        return on_memory and fingerprints.overlap(tensors.region(tensor), self._save.region)

    def _swap(self, value: Tensor) -> Tensor:
        if not (self._probe and self._is_saved(value)):
            return value
        if value.dtype is torch.bool:
            return ~value
        return torch.empty_like(value).copy_(self._probe(value, _noise(value)))


def _probes(thresholds: list[float]) -> Iterator[Probe]:
    """A slope may be flat around the present values, so the far ends and each kink are tried."""
    yield lambda value, noise: noise - 1.5 * value - 0.25
    yield lambda _, noise: noise
    for side in (1, -1):
        yield partial(_beside, 0, side * 1e3)
        for threshold in list(dict.fromkeys(thresholds))[:MOST_THRESHOLDS]:
            yield partial(_beside, threshold, side * _NEAR * (1 + abs(threshold)))


def _beside(level: float, distance: float, _: Tensor, noise: Tensor) -> Tensor:
    return level + distance * (1 + noise)


def asks_for_saved_tensors(real: RealNode) -> bool:
    """False for a custom backward whose code never mentions them, as in a straight-through one."""
    code = nodes.custom_backward_code(real)
    return code is None or any(name.startswith("saved_") for name in code.co_names)


def depends_on(real: RealNode, grads: Sequence[Tensor | None], save: Save) -> bool:
    """Call it just before the engine runs the node. True wherever the trial cannot be made."""
    dtype = save.region.dtype
    is_index = not (dtype.is_floating_point or dtype.is_complex or dtype is torch.bool)
    if isinstance(real, nodes.CustomNode) or is_index or nodes.runs_only_once(real):
        return True
    try:
        with torch.no_grad(), modes.no_dispatch_modes():
            grads = finite(grads)
            looking = _Disturb(save, None)
            plain = run(real, grads, looking)
            # Some formulas, such as that of prod, read other tensors when a mode is on.
            if _differ(plain, again := run(real, grads), _ROUNDING):
                return True
            jitter = _ROUNDING if _differ(plain, again) else 0  # a GPU may add in any order
            probes = _probes(looking.thresholds) if looking.is_passed else ()
            disturbed = (run(real, grads, _Disturb(save, one)) for one in probes)
            return any(_differ(plain, made, jitter) for made in disturbed)
    except RuntimeError:
        return True


def run(real: RealNode, grads: Sequence[Tensor | None], mode: Any = None) -> tuple[Any, ...]:
    """What the node would hand to each of its edges."""
    with mode or nullcontext():
        if isinstance(real, nodes.CustomNode):
            return nodes.by_edge(real, type(real).apply(real, *grads))  # past `after_node`
        results = real(*grads)
    return results if isinstance(results, tuple) else (results,)


def finite(grads: Sequence[Tensor | None]) -> list[Tensor | None]:
    """A NaN that flows in would hide whatever the saved values do."""
    return [
        grad.nan_to_num(1, 1, -1) if grad is not None and grad.layout is torch.strided else grad
        for grad in grads
    ]


def past_zeros(grads: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
    """Noise for a gradient that is all zeros, but by which a later pass may differentiate.

    Otherwise the same object.
    """
    with modes.unobserved():
        given = [grad for grad in grads if grad is not None]
        are_plain = (tensors.is_plain(g) and tensors.unwrap(g) is g for g in given)
        if not all(are_plain) or any(grad.is_nested for grad in given):
            return grads
        if not any(grad.requires_grad for grad in given) or any(grad.any() for grad in given):
            return grads
        return [g if g is None else torch.empty_like(g).copy_(_noise(g)) for g in grads]


def _noise(like: Tensor) -> Tensor:
    noise = torch.rand(like.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return noise.to(like.device)


def _differ(first: tuple[Any, ...], second: tuple[Any, ...], tolerance: float = 0) -> bool:
    same = partial(torch.allclose, rtol=tolerance, atol=tolerance / 1000, equal_nan=True)
    pairs = zip(first, second, strict=True)
    return any(one is not None and not same(one, other) for one, other in pairs)
