"""Whether a node's gradient depends on a saved tensor's values at all.

Nodes save tensors that they use only for a shape, or only for a gradient that this pass skips.
So the node is run twice on the side, once with noise in the tensor's place.
"""

from typing import Any

import torch
from torch import Tensor

from gradwatch.record import internals
from gradwatch.record.internals import RealNode
from gradwatch.trace.model import Save


class _Disturb(internals.DispatchMode):
    """Hands every op a noisy copy of any tensor on one memory."""

    def __init__(self, address: int | None) -> None:
        super().__init__()
        self._address = address

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        named = {name: self._swap(value) for name, value in (kwargs or {}).items()}
        return function(*self._swap(args), **named)

    def _swap(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._swap, value))
        if not isinstance(value, Tensor) or internals.address(value) != self._address:
            return value
        if value.dtype is torch.bool:
            return ~value
        noise = torch.rand(value.shape, generator=torch.Generator().manual_seed(0), device="cpu")
        return torch.empty_like(value).copy_(noise - 1.5 * value - 0.25)


def asks_for_saved_tensors(real: RealNode) -> bool:
    """False for a custom backward whose code never mentions them, as in a straight-through one."""
    code = internals.custom_backward_code(real)
    return code is None or any(name.startswith("saved_") for name in code.co_names)


def depends_on(real: RealNode, grads: tuple[Tensor | None, ...], save: Save) -> bool:
    """Call it just before the engine runs the node. True wherever the trial cannot be made."""
    dtype = save.region.dtype
    is_index = not (dtype.is_floating_point or dtype.is_complex or dtype is torch.bool)
    if isinstance(real, internals.CustomNode) or is_index or save.memory.device.type != "cpu":
        return True
    try:
        with torch.no_grad(), internals.without_dispatch_modes():
            plain, disturbed = (
                _run(real, grads, address) for address in (None, save.memory.address)
            )
            pairs = zip(plain, disturbed, strict=True)
            return any(one is not None and not torch.equal(one, other) for one, other in pairs)
    except RuntimeError:
        return True


def _run(real: RealNode, grads: tuple[Tensor | None, ...], address: int | None) -> tuple[Any, ...]:
    with _Disturb(address):
        results = real(*grads)
    return results if isinstance(results, tuple) else (results,)
