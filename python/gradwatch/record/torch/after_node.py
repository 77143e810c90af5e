"""Running code just after a node of a backward pass.

A custom node that has ever had a post-hook refuses to give out `ctx.input_grad_buffers`. So it
gets none: for the length of the pass, the method that the engine calls is wrapped instead. Only a
node that is already running without the wrapper gets a post-hook, since it is too late to wrap it.
"""

from collections.abc import Callable
from typing import Any, Protocol

from gradwatch.record.torch import nodes
from gradwatch.record.torch.nodes import Gradients, RealNode

Hook = Callable[[Gradients, Gradients], object]
"""It gets the gradients that the node made, one for each edge, and those that it was given."""


class Handle(Protocol):
    def remove(self) -> None: ...


def _called_method(real: RealNode) -> str:
    is_boxed = hasattr(real, "apply_boxed") and real._forward_cls.boxed_grads_call
    return "apply_boxed" if is_boxed else "apply"


class _WrappedApply:
    def __init__(self, real: RealNode, name: str) -> None:
        self._real, self._name = real, name
        self.hooks: list[Hook] = []

    def __call__(self, *args: Any) -> Any:
        given = args if self._name == "apply" else tuple(args[0])  # its backward may empty the box
        results = getattr(type(self._real), self._name)(self._real, *args)
        for hook in self.hooks:
            hook(nodes.by_edge(self._real, results), given)
        return results

    def remove(self) -> None:
        self._real.__dict__.pop(self._name, None)
        self.hooks.clear()  # their owners hold this handle, and that cycle would hold the graph


WRAPPER = _WrappedApply.__call__.__code__


def register(real: RealNode, hook: Hook) -> Handle:
    """Remove all of a node's handles together, when the pass ends."""
    if isinstance(real, nodes.CustomNode):
        name = _called_method(real)
        if name in vars(real) or real is not nodes.running_node():
            wrapped: _WrappedApply = real.__dict__.setdefault(name, _WrappedApply(real, name))
            wrapped.hooks.append(hook)
            return wrapped
    handle: Handle = real.register_hook(hook)
    return handle


def attributes_of(ctx: RealNode) -> list[Any]:
    """The values that the user's own code put there."""
    return [value for value in vars(ctx).values() if type(value) is not _WrappedApply]
