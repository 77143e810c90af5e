"""Wrappers that bring other threads under the watch, since a mode belongs to one thread."""

import threading
from collections.abc import Callable
from typing import Any

from gradwatch.record import watches
from gradwatch.record.calls import log, threads
from gradwatch.record.intercept import mode
from gradwatch.record.saves import graph
from gradwatch.trace.recording import Recording

Function = Callable[..., Any]

_inherited: dict[int, tuple[Recording, ...]] = {}


def thread_start(original: Function) -> Function:
    def start(thread: threading.Thread) -> Any:
        if threading.get_ident() in threads.watched:
            _inherited[id(thread)] = watches.own()
        return original(thread)

    return start


def thread_body(original: Function) -> Function:
    def bootstrap(thread: threading.Thread) -> Any:
        watches.report_to(_inherited.pop(id(thread), ()))
        return _watched(original, thread)

    return bootstrap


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
