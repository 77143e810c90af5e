"""Capturing where a call was made, cheaply enough to do it for every call."""

import sys
import weakref
from itertools import count
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from gradwatch.record import internals, memories
from gradwatch.record.internals import MODULE_CALL, MODULE_CALL_BODY
from gradwatch.trace.frames import is_users_file, renamed, stand_ins
from gradwatch.trace.model import Call, Frames, Module, Scope

clock = count(1)
_SCOPE_KEY = "__gradwatch_scope__"
_modules: dict[int, tuple[Module, weakref.ref[torch.nn.Module]]] = {}


def capture(op: str, frame: FrameType | None = None) -> Call:
    frames, scope = _walk(frame or sys._getframe(1))
    time = next(clock)
    if scope:
        scope.latest = time
    return Call(time, op, frames, scope)


def _walk(frame: FrameType | None) -> tuple[Frames, Scope | None]:
    """The frames up to the nearest module call, whose own stack is walked only once.

    Module calls are read off the stack because global module hooks slow every module down. The
    locals of the user's frames are never read: before Python 3.13 that keeps their tensors alive.
    """
    frames: Frames = []
    while frame is not None:
        code = frame.f_code
        if code is MODULE_CALL:
            variables = frame.f_locals
            scope = variables.get(_SCOPE_KEY)
            if scope is None:
                scope = variables[_SCOPE_KEY] = _open_scope(frame, variables)
            return frames, scope
        if code is not MODULE_CALL_BODY:
            frames.append((code, frame.f_lasti))
            if code.co_name == "<module>":
                if is_users_file(code.co_filename):
                    break
                if filename := stand_ins.get(code.co_filename):
                    frames[-1] = renamed(code, filename), frame.f_lasti
                    break
        frame = frame.f_back
    return frames, None


def _open_scope(frame: FrameType, variables: Any) -> Scope:
    frames, parent = _walk(frame.f_back)
    known = _modules.get(id(variables["self"]))
    module = known[0] if known else describe_module(variables["self"])
    if module.first_caller is None:
        module.first_caller = frames
    time = next(clock)
    module.calls += 1
    if parent:
        parent.latest = time
    return Scope(module, frames, parent, internals.addresses(variables["args"]), time, module.calls)


def describe_module(real: torch.nn.Module, seen: set[int] | None = None) -> Module:
    """Record a module's tree, and mark the memory of its parameters and buffers as theirs."""
    key = id(real)
    if key not in _modules:
        inplace = vars(real).get("inplace") is True
        record = Module(type(real).__name__, inplace, type(real).__module__.startswith("torch.nn."))
        _modules[key] = record, weakref.ref(real, lambda _: _modules.pop(key, None))
    module = _modules[key][0]
    seen = seen if seen is not None else set()
    seen.add(key)
    children, parameters, buffers = internals.module_members(real)
    for name, tensor in (*parameters.items(), *buffers.items()):
        # torch.func.functional_call puts plain tensors in the place of parameters for a while.
        if isinstance(tensor, torch.nn.Parameter if name in parameters else Tensor):
            memory = memories.of(tensor)
            memory.parameter = name in parameters
            memory.owners = memory.owners or {}
            memory.owners.setdefault(memories.region_of(tensor).offset, (module, name))
    for name, child in children.items():
        if isinstance(child, torch.nn.Module) and id(child) not in seen:
            record = describe_module(child, seen)
            if record.parent is None and module.root is not record:
                record.parent, record.attribute = module, name
    return module
