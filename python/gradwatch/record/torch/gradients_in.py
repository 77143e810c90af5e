"""The gradients that the engine has handed to the Python code that is running."""

from collections.abc import Sequence
from types import FrameType
from typing import NamedTuple

import torch
from torch import Tensor

from gradwatch.record.torch import after_node, nodes, tensors
from gradwatch.record.torch.nodes import RealNode

OF_MODULE_HOOKS = "BackwardHookFunctionBackward"
"""The node that a module's backward hooks hang on. It hands its gradients on as they are."""
_CALLERS = (torch.autograd.graph._engine_run_backward.__code__, after_node.WRAPPER)
_CUSTOM_BACKWARD = torch.autograd.function.BackwardCFunction.apply.__code__
_HELD_DURING_CUSTOM_BACKWARD = int(torch.__version__ < "2.13")
"""The references to an incoming gradient that the engine itself keeps."""


class Incoming(NamedTuple):
    index: int  # type: ignore[assignment]
    other_holders: int


def on_memory_of(target: Tensor, frame: FrameType) -> Incoming | None:
    """The argument of the running backward or hook that shares this tensor's memory."""
    while frame.f_back and frame.f_back.f_code not in _CALLERS:
        frame = frame.f_back
    code, address = frame.f_code, tensors.address(target)
    if code is _CUSTOM_BACKWARD:
        given, engines_own = frame.f_locals["args"], _HELD_DURING_CUSTOM_BACKWARD
    else:
        given, engines_own = _given_to_hook(frame), 1
    for index, gradient in enumerate(given):
        if isinstance(gradient, Tensor) and tensors.address(gradient) == address:
            is_weight = gradient.is_leaf and gradient.requires_grad  # a hook after accumulation
            holders = _holders_beside(target, gradient) - engines_own
            return None if is_weight else Incoming(index, holders)
    return None


def _holders_beside(target: Tensor, gradient: Tensor) -> int:
    """The target may be the gradient, a view of it, or its `.data`, and is no other holder."""
    if tensors.base(target) is tensors.base(gradient):
        return min(map(tensors.other_holders, (gradient, target)))
    return tensors.other_holders(gradient) - 1


def _given_to_hook(frame: FrameType) -> Sequence[object]:
    """A tensor's hook gets one gradient. A node's, and so a module's, gets all in a tuple."""
    code, variables = frame.f_code, frame.f_locals
    count = len(nodes.running_node()._input_metadata)
    arguments = [variables.get(name) for name in code.co_varnames[: code.co_argcount]]
    if single := [value for value in arguments if isinstance(value, Tensor)]:
        return single[:1] if count == 1 else ()
    last = arguments[-1] if arguments else None
    return last if type(last) is tuple and len(last) == count else ()


def fits(node: RealNode, index: int, gradient: Tensor) -> bool:
    """If not, the engine sums or converts it on the way, which makes a new tensor."""
    form = node._input_metadata[index]
    return bool(tuple(form.shape) == gradient.shape and form.dtype == gradient.dtype)
