"""Capturing where a call was made, cheaply enough to do it for every call."""

import sys
from inspect import CO_ASYNC_GENERATOR, CO_COROUTINE, CO_GENERATOR
from types import CodeType, FrameType
from typing import Any

from gradwatch.record import watches
from gradwatch.record.calls import log, modules
from gradwatch.record.torch import tensors
from gradwatch.record.torch.entrances import MODULE_CALL, MODULE_CALL_BODY
from gradwatch.record.watches import clock
from gradwatch.trace.frames import is_users_file, renamed, stand_ins
from gradwatch.trace.model import Call, Frames, Scope, blank

MOST_OUTER_FRAMES = 100
_DEEP = 10
"""After a walk of so many frames, the next one gets a short cut."""
_RESUMABLE = CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR
_SCOPE_KEY = "__gradwatch_scope__"
_LAST_FRAMES = frozenset((MODULE_CALL.co_qualname, MODULE_CALL_BODY.co_qualname, "<module>"))
"""The names of those at which a walk may end. For all other frames, this is the only test."""


class _Callers:
    """A frame's callers and its scope, which stay the same while it runs.

    It stands in the frame's `f_trace`, the one place that dies with a frame and can be read
    without copying its locals. To a debugger it is as good as None.
    """

    __slots__ = ("frames", "scope")

    def __init__(self, frames: Frames, scope: Scope | None) -> None:
        self.frames, self.scope = frames, scope

    def __call__(self, *_: Any) -> None:
        return None

    def __bool__(self) -> bool:
        return False


def caller() -> FrameType | None:
    """Who called the function that asks. On a GPU's thread that can be C++, which has no frame."""
    return sys._getframe(1).f_back


def capture(op: str, start: Any = None) -> Call:
    call = blank(Call)
    call.frames, scope = _walk(start or sys._getframe(1))
    call.op, call.scope = op, scope
    call.time = time = next(clock)
    if scope is not None:
        scope.latest = time
    return call


def pose_as(frame: Any, inner: Frames, caller: Call) -> None:
    """From now on, the calls that this frame makes come from those frames within that call."""
    frame.f_trace = _Callers(inner + caller.frames, caller.scope)


def _walk(start: Any, is_likely_to_last: bool = False) -> tuple[Frames, Scope | None]:
    """The frames up to the nearest module call, whose own stack is walked only once.

    Module calls are read off the stack because global module hooks slow every module down. The
    locals of the user's frames are never read: before Python 3.13 that keeps their tensors alive.
    """
    frames: Frames = ()
    frame = start
    while frame:
        code = frame.f_code
        if frame.f_trace is not None and type(callers := frame.f_trace) is _Callers:
            whole, scope = frames + ((code, frame.f_lasti),) + callers.frames, callers.scope  # noqa: RUF005
            break
        if code.co_qualname in _LAST_FRAMES:
            entrance = frame.f_back if code is MODULE_CALL_BODY else frame
            if entrance.f_code is MODULE_CALL:
                variables, whole = entrance.f_locals, frames
                scope = variables.get(_SCOPE_KEY) or _open(entrance, variables)
                break
            if own := _as_users_top_level(code):
                whole, scope = (*frames, (own, frame.f_lasti)), None
                break
        frames += ((code, frame.f_lasti),)
        frame = frame.f_back
    else:
        waiting = log.waiting_call()
        whole, scope = (frames + waiting[0].frames, waiting[0].scope) if waiting else (frames, None)
    if frames and (is_likely_to_last or len(frames) > _DEEP):
        _leave_short_cuts(start, len(frames), whole, scope)
    return whole, scope


def _as_users_top_level(code: CodeType) -> CodeType | None:
    if code.co_qualname != "<module>":
        return None
    if is_users_file(code.co_filename):
        return code
    filename = stand_ins.get(code.co_filename)
    return renamed(code, filename) if filename else None


def _leave_short_cuts(frame: Any, count: int, frames: Frames, scope: Scope | None) -> None:
    """In every other frame, since there is no telling which of them will last."""
    for index in range(0, count, 2):
        if index:
            frame = frame.f_back.f_back
        if frame.f_trace is None and not frame.f_code.co_flags & _RESUMABLE:
            frame.f_trace = _Callers(frames[index + 1 : index + MOST_OUTER_FRAMES], scope)


def _open(frame: FrameType, variables: Any) -> Scope:
    scope = blank(Scope)
    # What calls one module mostly goes on to call others.
    scope.frames, parent = _walk(frame.f_back, True)
    scope.parent, scope.time = parent, next(clock)
    if parent:
        parent.latest = scope.time
    module = scope.module = modules.of(variables["self"])
    scope.number = module.calls = module.calls + 1
    if not variables["self"].training:
        scope.is_training = False
    if module.first_caller is None:
        module.first_caller = scope.frames
        if module.weights and not (module.parent or module.variable):
            watches.safely(modules.find_owners, variables["self"], frame.f_back)
    scope.arguments = tensors.addresses(variables["args"])
    variables[_SCOPE_KEY] = scope
    return scope
