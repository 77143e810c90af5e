"""Some of PyTorch's Python functions leave an argument out when they hand their call to a mode.

`F.l1_loss` loses its `weight` that way. The function's own frame is still running, and has it.
"""

import inspect
import sys
from types import FrameType, FunctionType
from typing import Any

_PASSED_UNDER_ANOTHER_NAME = {"grad_variables"}


def parameter_count(function: Any) -> int:
    """A call with fewer arguments than this may have lost one."""
    if not isinstance(function := inspect.unwrap(function), FunctionType):
        return 0
    code = function.__code__
    takes_any_number = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    has_optional = function.__defaults__ or function.__kwdefaults__
    return sys.maxsize if takes_any_number and has_optional else _count(function)


def _count(function: FunctionType) -> int:
    return function.__code__.co_argcount + function.__code__.co_kwonlyargcount


def restored(
    function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], frame: FrameType
) -> dict[str, Any]:
    function = inspect.unwrap(function)
    code = function.__code__
    if frame.f_code is not code:
        return kwargs
    positional = code.co_varnames[: code.co_argcount]
    defaults = dict(zip(positional[::-1], (function.__defaults__ or ())[::-1], strict=False))
    defaults |= function.__kwdefaults__ or {}
    passed, variables = {*positional[: len(args)], *_PASSED_UNDER_ANOTHER_NAME}, frame.f_locals
    lost = {
        name: variables[name]
        for name, default in defaults.items()
        if name not in passed and name not in kwargs and variables[name] is not default
    }
    return kwargs | lost
