"""Wrappers that bring other threads under the watch, since a mode belongs to one thread."""

import sys
import threading
from collections.abc import Callable
from typing import Any

from torch import nn

from gradwatch.record import watches
from gradwatch.record.calls import log, modules, stacks, threads
from gradwatch.record.intercept import mode
from gradwatch.record.saves import graph
from gradwatch.record.torch import entrances
from gradwatch.trace.model import Call
from gradwatch.trace.recording import Recording

Function = Callable[..., Any]

_inherited: dict[int, tuple[tuple[Recording, ...], tuple[Call, int] | None]] = {}


def thread_start(original: Function) -> Function:
    def start(thread: threading.Thread) -> Any:
        if threading.get_ident() in threads.watched:
            caller, call = sys._getframe(1), None
            if caller.f_code is entrances.PARALLEL_APPLY:
                call = watches.safely(stacks.capture, "parallel_apply", caller)
            _inherited[id(thread)] = watches.own(), (call, threading.get_ident()) if call else None
        return original(thread)

    return start


def thread_body(original: Function) -> Function:
    def bootstrap(thread: threading.Thread) -> Any:
        audience, log.here.log.started_by = _inherited.pop(id(thread), ((), None))
        watches.report_to(audience)
        try:
            threads.begin(thread)
            return _watched(original, thread)
        finally:
            threads.end()

    return bootstrap


def replicate(original: Function) -> Function:
    """`DataParallel` calls new copies of each module at every step. They go by its name."""

    def copy(module: nn.Module) -> Any:
        replica = original(module)
        watches.safely(modules.add_replica, module, replica)
        return replica

    return copy


def executor_task(original: Function) -> Function:
    """Its pool may have been running before the watch began."""

    def run(*args: Any) -> Any:
        return original(*args) if mode.is_on() else _watched(original, *args)

    return run


def _watched(work: Function, *args: Any) -> Any:
    if not watches.running:
        return work(*args)
    try:
        mode.join_thread()
        return work(*args)
    finally:
        mode.leave_thread()
        watches.safely(graph.search, log.here.log)  # its log may end with it
