"""The function mode through which PyTorch shows its calls, and its place on the mode stack."""

import sys
import warnings
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from gradwatch.record import watches
from gradwatch.record.calls import storages, threads
from gradwatch.record.cuts import calls, following, no_gradient, switches
from gradwatch.record.intercept import user_warnings
from gradwatch.record.intercept.observer import observe
from gradwatch.record.passes import missing_gradients
from gradwatch.record.saves import attention, live
from gradwatch.record.torch import dispatch, lost_arguments, modes, ops
from gradwatch.record.torch.ops import Kind
from gradwatch.trace.frames import is_users_file

_IGNORED, _GRADIENT, _SWITCH = Kind.IGNORED, Kind.GRADIENT, Kind.SWITCH


class Watching(TorchFunctionMode):
    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kwargs is None:
            kwargs = {}
        if is_compiling():
            return function(*args, **kwargs)
        op = ops.classified.get(function) or ops.classify(function)
        try:
            caller: Any = sys._getframe(1)
        except ValueError:  # as `stacks.caller`, which would cost every op a call
            caller = None
        if op.is_python and caller and (own := dispatch.function_behind(caller)):
            caller = own.f_back
            if op.parameters > len(args) + len(kwargs):
                kwargs = lost_arguments.restored(function, args, kwargs, own)
        if not watches.running:
            _leave_soon()
            return function(*args, **kwargs)
        if not warnings.filters or warnings.filters[0] is not user_warnings.FILTER:
            user_warnings.put_filter_first()
        if op.kind is _IGNORED or modes.is_jit_tracing():
            return function(*args, **kwargs)
        if op.is_only_noted:
            if op.kind is _GRADIENT:
                return _read_gradient(args[0], function(*args, **kwargs), caller)
            if op.kind is _SWITCH:
                outer = caller and caller.f_back
                if switches.here.open or (outer and is_users_file(outer.f_code.co_filename)):
                    switches.note(caller, *args or kwargs.values())
            elif (following.is_on or no_gradient.drops_awaited) and args[1] is None:
                watches.safely(no_gradient.note_dropped, args[0], caller)
            return function(*args, **kwargs)
        if live.exposed and attention.passes_to_trace > 0:
            return attention.tracer.paused(observe, op, function, args, kwargs, caller)
        return observe(op, function, args, kwargs, caller)


def _read_gradient(owner: Tensor, grad: Tensor | None, caller: FrameType | None) -> Tensor | None:
    if grad is not None and modes.is_grad_enabled():
        watches.safely(storages.mark_gradient, grad)
    if (following.is_on or grad is None) and caller and is_users_file(caller.f_code.co_filename):
        if grad is None:
            watches.safely(missing_gradients.note_read, owner, caller)
        else:
            watches.safely(calls.note_gradient, grad, caller)
    return grad


MODE = Watching()


def is_on() -> bool:
    depth = modes.function_mode_count()
    if depth < 2:
        return depth == 1 and modes.function_mode_at(0) is MODE
    return any(modes.function_mode_at(index) is MODE for index in range(depth))


def is_alone() -> bool:
    return modes.function_mode_count() == 1 and modes.function_mode_at(0) is MODE


def switch_on() -> bool:
    """Join this thread's mode stack. Returns whether that was a change."""
    if is_on():
        return False
    modes.push_function_mode(MODE)
    return True


def switch_off() -> int | None:
    """Leave the stack, wherever in it. Returns the place, for `switch_back`."""
    if is_alone():
        modes.pop_function_mode()
        return 0
    place, above = None, []
    while is_on():  # an interrupt in PyTorch's own popping and pushing can leave it there twice
        if (mode := modes.pop_function_mode()) is not MODE:
            above.append(mode)
        place = modes.function_mode_count()
    for mode in reversed(above):
        modes.push_function_mode(mode)
    return place


def switch_back(place: int | None) -> None:
    if place == 0 and watches.running and not modes.function_mode_count():
        modes.push_function_mode(MODE)
    elif place is not None and watches.running and not is_on():
        above = []
        while modes.function_mode_count() > place:
            above.append(modes.pop_function_mode())
        for mode in (MODE, *above[::-1]):
            modes.push_function_mode(mode)


def call_outside(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    place = None
    try:
        place = switch_off()
        return function(*args, **kwargs)
    finally:
        switch_back(place)


def join_thread() -> bool:
    threads.join()
    return switch_on()


def leave_thread() -> bool:
    threads.leave()
    return switch_off() is not None


def _leave_soon() -> None:
    """Leave a thread that outlived the watch. PyTorch puts the mode back after this call."""

    def leave(frame: FrameType, event: str, argument: Any) -> None:
        if watches.running or leave_thread():
            sys.setprofile(None)

    if sys.getprofile() is None:
        sys.setprofile(leave)
