"""PyTorch's helpers that go through all the gradients, and write to none.

They pass the mode several times for each parameter, so it stays off unless calls are followed.
"""

from collections.abc import Callable
from inspect import isfunction, unwrap
from typing import Any

from gradwatch.record.cuts import following, no_gradient
from gradwatch.record.intercept import mode
from gradwatch.record.nans import forward
from gradwatch.record.passes import running
from gradwatch.trace.frames import is_torch_file

Function = Callable[..., Any]


def zero_grad(original: Function) -> Function:
    """That of an optimizer or a module. It writes only if it is told to keep the tensors."""
    drops_by_default = _is_stock(original) and unwrap(original).__defaults__ == (True,)

    def drop(owner: object, *args: Any, **kwargs: Any) -> Any:
        is_dropping = drops_by_default and (*args, *kwargs.values()) in ((), (True,))
        if is_dropping and not (following.is_on or no_gradient.drops_awaited):
            return mode.call_outside(original, (owner, *args), kwargs)
        return original(owner, *args, **kwargs)

    return drop


def total_norm(original: Function) -> Function:
    """The first half of `clip_grad_norm_`."""
    is_stock = _is_stock(original)

    def measure(*args: Any, **kwargs: Any) -> Any:
        is_listed = args and type(args[0]) is list  # a generator could run any code
        if is_stock and is_listed and not (following.is_on or forward.is_on or running.under_way):
            return mode.call_outside(original, args, kwargs)
        return original(*args, **kwargs)

    return measure


def _is_stock(function: Function) -> bool:
    return isfunction(function) and is_torch_file(function.__code__.co_filename)
