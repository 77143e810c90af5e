"""Running code just after a node of a backward pass.

A custom node that has ever had a post-hook refuses to give out `ctx.input_grad_buffers`. So it
gets none: for the length of the pass, the method that the engine calls is wrapped instead.
"""

from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor

from gradwatch.record.torch import nodes
from gradwatch.record.torch.nodes import RealNode

Gradients = tuple[Tensor | None, ...]
Hook = Callable[[Gradients, Gradients], object]
"""It gets the gradients that the node made, one for each edge, and those that it was given."""


class Handle(Protocol):
    def remove(self) -> None: ...


class _WrappedApply:
    def __init__(self, real: RealNode) -> None:
        self._real = real
        self._is_boxed = hasattr(real, "apply_boxed") and real._forward_cls.boxed_grads_call
        self.name = "apply_boxed" if self._is_boxed else "apply"
        self.hooks: list[Hook] = []

    def __call__(self, *args: Any) -> Any:
        given = tuple(args[0]) if self._is_boxed else args  # its backward may empty the box
        results = getattr(type(self._real), self.name)(self._real, *args)
        for hook in self.hooks:
            hook(nodes.by_edge(self._real, results), given)
        return results

    def remove(self) -> None:
        self._real.__dict__.pop(self.name, None)


WRAPPER = _WrappedApply.__call__.__code__


def register(real: RealNode, hook: Hook) -> Handle:
    """Remove all of a node's handles together, when the pass ends."""
    if isinstance(real, nodes.CustomNode):
        new = _WrappedApply(real)
        if new.name in vars(real) or real is not nodes.running_node():
            wrapped: _WrappedApply = real.__dict__.setdefault(new.name, new)
            wrapped.hooks.append(hook)
            return wrapped
    handle: Handle = real.register_hook(hook)
    return handle


def attributes_of(ctx: RealNode) -> list[Any]:
    """The values that the user's own code put there."""
    return [value for value in vars(ctx).values() if type(value) is not _WrappedApply]
