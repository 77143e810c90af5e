"""The function mode through which PyTorch shows its calls, and its place on the mode stack."""

import sys
from types import FrameType
from typing import Any

from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from gradwatch.record import internals, ops
from gradwatch.record.observer import observe
from gradwatch.record.state import State

_UNCLASSIFIED: Any = object()


class Mode(TorchFunctionMode):
    def __init__(self, state: State) -> None:
        self.state = state

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kwargs is None:
            kwargs = {}
        if is_compiling():
            return function(*args, **kwargs)
        op = ops.classified.get(function, _UNCLASSIFIED)
        if op is _UNCLASSIFIED:
            op = ops.classify(function)
        if op is None or internals.is_jit_tracing():
            return function(*args, **kwargs)
        if not self.state.recordings:
            self._leave_soon()
            return function(*args, **kwargs)
        return observe(self.state, op, function, args, kwargs)

    def is_on(self) -> bool:
        depth = internals.function_mode_count()
        if depth < 2:
            return depth == 1 and internals.function_mode_at(0) is self
        return any(internals.function_mode_at(index) is self for index in range(depth))

    def switch_on(self) -> bool:
        """Join this thread's mode stack. Returns whether that was a change."""
        if self.is_on():
            return False
        internals.push_function_mode(self)
        return True

    def switch_off(self) -> int | None:
        """Leave the stack, wherever in it. Returns the place, for `switch_back`."""
        if not self.is_on():
            return None
        above = []
        while (mode := internals.pop_function_mode()) is not self:
            above.append(mode)
        place = internals.function_mode_count()
        for mode in reversed(above):
            internals.push_function_mode(mode)
        return place

    def switch_back(self, place: int | None) -> None:
        if place is not None and self.state.recordings and not self.is_on():
            modes = []
            while internals.function_mode_count() > place:
                modes.append(internals.pop_function_mode())
            for mode in (self, *modes[::-1]):
                internals.push_function_mode(mode)

    def _leave_soon(self) -> None:
        """Leave a thread that outlived the watch. PyTorch puts the mode back after this call."""

        def leave(frame: FrameType, event: str, argument: Any) -> None:
            if self.switch_off() is not None:
                sys.setprofile(None)

        if sys.getprofile() is None:
            sys.setprofile(leave)
