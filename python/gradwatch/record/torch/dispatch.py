"""How PyTorch's Python functions, such as `F.relu`, hand their call to a mode.

The mode then calls the function again, so its frame is on the stack twice.
"""

from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from gradwatch.record.torch import modes

Function = Callable[..., Any]

NAME = "handle_torch_function"
USERS = (torch.nn.functional, torch.functional, torch._tensor)
DISPATCHER = torch.overrides.handle_torch_function.__code__


def short_cut(mode: TorchFunctionMode, original: Function) -> Function:
    """PyTorch first lists the arguments' types, which takes longer than a small op does."""

    def handle_torch_function(function: Function, given: Any, /, *args: Any, **kwargs: Any) -> Any:
        if modes.function_mode_count() == 1 and modes.function_mode_at(0) is mode:
            try:
                modes.pop_function_mode()
                result = mode.__torch_function__(function, (), args, kwargs)
            finally:
                modes.push_function_mode(mode)
            if result is not NotImplemented:
                return result
        return original(function, given, *args, **kwargs)

    return handle_torch_function


SHORT_CUT: CodeType = short_cut(TorchFunctionMode(), print).__code__


def function_behind(frame: Any) -> Any:
    """The frame of the Python function for which this frame called the mode, or else None."""
    if frame.f_code is DISPATCHER:
        frame = frame.f_back
    elif frame.f_code is not SHORT_CUT:
        return None
    return frame.f_back if frame.f_code is SHORT_CUT else frame
