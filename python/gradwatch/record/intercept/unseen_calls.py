"""Wrappers for the calls that pass no function mode, or that a mode would change."""

import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import FrameType
from typing import Any

import torch
from torch import nn

from gradwatch.record import watches
from gradwatch.record.calls import log, stacks
from gradwatch.record.calls.entries import ENTRY, Entry
from gradwatch.record.intercept import checkpoints, mode
from gradwatch.record.intercept.observer import observe
from gradwatch.record.saves import graph, hidden, live, polling
from gradwatch.record.torch import entrances, modes, nodes, sharding, tensors
from gradwatch.record.torch.nodes import RealNode
from gradwatch.record.torch.ops import Kind, Op
from gradwatch.trace.frames import PACKAGE_FOLDER
from gradwatch.trace.model import BROADCAST_OP, Call, KnownBy

Function = Callable[..., Any]


def function_apply(_: Any) -> Any:
    def apply(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        original = entrances.native_apply.__get__(None, cls)
        if not (watches.is_recording() and (log.here.log.compiled or mode.is_on())):
            return original(*args, **kwargs)
        op = Op(f"{cls.__name__}.apply", Kind.ENCLOSING)
        if log.here.log.compiled or not checkpoints.may_run_again(cls):
            return observe(op, original, args, kwargs, stacks.caller())
        trail, followed = checkpoints.following(cls, original)
        result = observe(op, followed, args, kwargs, stacks.caller())
        watches.safely(checkpoints.attach, trail, result)
        return result

    entrances.hide_from_compiler(apply)
    return classmethod(apply)


def watching_custom_nodes() -> AbstractContextManager[Any]:
    """On newer PyTorch, an `apply` that was bound before the watch began passes no wrapper."""
    if not (entrances.NATIVE_APPLY and entrances.node_creation_hook):
        return nullcontext()

    def created(real: RealNode) -> None:
        if isinstance(real, nodes.CustomNode) and watches.is_recording():
            caller = stacks.caller()
            if not (caller and caller.f_code.co_filename.startswith(PACKAGE_FOLDER)):
                watches.safely(_record_custom_node, real, caller)

    entrances.hide_from_compiler(created)
    hook: AbstractContextManager[Any] = entrances.node_creation_hook(created)
    return hook


def _record_custom_node(real: RealNode, caller: FrameType | None) -> None:
    thread, number = log.here.log, nodes.sequence_number(real)
    op = real.name().removesuffix("Backward") + ".apply"
    call = thread.compiled or stacks.capture(op, caller)
    entry = Entry(call, number, number + 1, modes.are_saves_hooked())
    real.metadata[ENTRY], real.metadata[checkpoints.SEEN_LATE] = entry, True
    hidden.record(entry, [real], [])


def opaque(name: str, original: Function) -> Function:
    op = Op(name, Kind.ENCLOSING)

    def call(*args: Any, **kwargs: Any) -> Any:
        if watches.is_recording() and mode.is_on():
            return observe(op, original, args, kwargs, stacks.caller())
        return original(*args, **kwargs)

    entrances.hide_from_compiler(call)
    return call


def buffer_sync(original: Function) -> Function:
    """DDP mostly writes the values that a buffer already has, so they must be compared."""
    op = Op(BROADCAST_OP, Kind.UNCOUNTED, lists_operands=True)

    def sync(model: Any) -> Any:
        if watches.is_recording() and mode.is_on():
            buffers = watches.safely(sharding.synced_buffers, model) or []
            return observe(op, lambda _: original(model), (buffers,), {}, stacks.caller())
        return original(model)

    entrances.hide_from_compiler(sync)
    return sync


def before_unseen_writes(op: str) -> Call:
    """From here to `after_unseen_writes`, every bump is known to be this call's."""
    graph.catch_up()
    call = stacks.capture(op)
    polling.counters(call)
    return call


def after_unseen_writes(call: Call) -> None:
    polling.counters(call, None, KnownBy.CALL)


def set_storage(original: Function) -> Function:
    """The one in-place method that PyTorch hides from modes."""

    def set_(*args: Any, **kwargs: Any) -> Any:
        is_of_use = watches.is_recording() and (live.counted or log.has_unsearched_results())
        # PyTorch makes fake tensors so, in a state in which saved subclasses cannot be read.
        is_of_use = is_of_use and not (args and getattr(args[0], "is_meta", False))
        call = watches.safely(before_unseen_writes, "set_") if is_of_use else None
        result = original(*args, **kwargs)
        if call:
            watches.safely(after_unseen_writes, call)
        return result

    return set_


def unwatched(original: Function) -> Function:
    """For code of PyTorch's own that only asks about tensors, and asks often."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return mode.call_outside(original, args, kwargs)

    entrances.hide_from_compiler(call)
    return call


def fast_path(original: Function) -> Function:
    """Under any function mode these modules skip their fused kernels, and give other values."""
    op = Op(original.__qualname__.partition(".")[0], Kind.ENCLOSING)

    def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if module.training or not watches.is_recording() or _needs_grad(module, args):
            return original(module, *args, **kwargs)
        place = None
        try:
            if (place := mode.switch_off()) is None:
                return original(module, *args, **kwargs)
            return observe(op, functools.partial(original, module), args, kwargs, sys._getframe())
        finally:
            mode.switch_back(place)

    return forward


def _needs_grad(module: nn.Module, args: tuple[Any, ...]) -> bool:
    """If so, the fast path is ruled out anyway."""
    with modes.no_function_modes():
        if not torch.is_grad_enabled():
            return False
        return any(tensor.requires_grad for tensor in tensors.among(args[:1])) or all(
            parameter.requires_grad for parameter in module.parameters()
        )
