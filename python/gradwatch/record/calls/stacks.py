"""Capturing where a call was made, cheaply enough to do it for every call."""

import sys
from inspect import CO_ASYNC_GENERATOR, CO_COROUTINE, CO_GENERATOR
from types import FrameType
from typing import Any

from gradwatch.record.calls import modules
from gradwatch.record.torch import tensors
from gradwatch.record.torch.entrances import MODULE_CALL, MODULE_CALL_BODY
from gradwatch.record.watches import clock
from gradwatch.trace.frames import is_users_file, renamed, stand_ins
from gradwatch.trace.model import Call, Frames, Scope

MOST_OUTER_FRAMES = 100
_DEEP = 8
"""After a walk of so many frames, the next one gets a short cut."""
_RESUMABLE = CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR
_SCOPE_KEY = "__gradwatch_scope__"


class _Callers:
    """A frame's callers, which stay the same while it runs.

    It stands in the frame's `f_trace`, the one place that dies with a frame and can be read
    without copying its locals. To a debugger it is as good as None.
    """

    __slots__ = ("frames", "scope")

    def __init__(self, frames: Frames, scope: Scope | None) -> None:
        self.frames = frames
        self.scope = scope

    def __call__(self, *_: Any) -> None:
        return None

    def __bool__(self) -> bool:
        return False


def capture(op: str, frame: FrameType | None = None) -> Call:
    frames, scope = _walk(frame or sys._getframe(1))
    time = next(clock)
    if scope:
        scope.latest = time
    return Call(time, op, frames, scope)


def _walk(start: FrameType | None) -> tuple[Frames, Scope | None]:
    """The frames up to the nearest module call, whose own stack is walked only once.

    Module calls are read off the stack because global module hooks slow every module down. The
    locals of the user's frames are never read: before Python 3.13 that keeps their tensors alive.
    """
    frames: Frames = []
    outer: Frames = []
    frame, scope = start, None
    while frame is not None:
        code = frame.f_code
        if code is MODULE_CALL:
            variables = frame.f_locals
            scope = variables.get(_SCOPE_KEY)
            if scope is None:
                scope = variables[_SCOPE_KEY] = _open_scope(frame, variables)
            break
        if code is not MODULE_CALL_BODY:
            frames.append((code, frame.f_lasti))
            if type(callers := frame.f_trace) is _Callers:
                outer, scope = callers.frames, callers.scope
                break
            if code.co_qualname == "<module>":
                if is_users_file(code.co_filename):
                    break
                if filename := stand_ins.get(code.co_filename):
                    frames[-1] = renamed(code, filename), frame.f_lasti
                    break
        frame = frame.f_back
    if len(frames) > _DEEP:
        _leave_short_cuts(start, len(frames), frames + outer, scope)
    return frames + outer if outer else frames, scope


def _leave_short_cuts(frame: Any, walked: int, frames: Frames, scope: Scope | None) -> None:
    """In every other frame, since there is no telling which of them will last."""
    for index in range(walked - 1):
        while frame.f_code is MODULE_CALL_BODY:
            frame = frame.f_back
        if index % 2 and frame.f_trace is None and not frame.f_code.co_flags & _RESUMABLE:
            frame.f_trace = _Callers(frames[index + 1 : index + MOST_OUTER_FRAMES], scope)
        frame = frame.f_back


def _open_scope(frame: FrameType, variables: Any) -> Scope:
    frames, parent = _walk(frame.f_back)
    module = modules.of(variables["self"])
    if module.first_caller is None:
        module.first_caller = frames
    time = next(clock)
    module.calls += 1
    if parent:
        parent.latest = time
    return Scope(module, frames, parent, tensors.addresses(variables["args"]), time, module.calls)
