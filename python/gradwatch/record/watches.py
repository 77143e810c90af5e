"""The watches that are running, which of them a thread reports to, and gradwatch's own faults."""

import os
import re
import threading
from collections.abc import Callable
from dataclasses import astuple
from itertools import count
from typing import Any, ParamSpec, TypeVar

import torch

from gradwatch.errors import StaleWriteError
from gradwatch.record.torch import modes
from gradwatch.trace.model import Call
from gradwatch.trace.recording import STRICT_VARIABLE, Options, Recording, describe_fault

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_DEVICE_ERROR = re.compile("(CUDA|HIP) error: ")

lock: Any = threading.RLock()
"""Held for all of the recorder's own work, and never while the user's call runs."""
clock = count(1)
running: list[Recording] = []
options = Options()
"""All that any running watch asks for."""
is_paused = False
"""While a CUDA graph is captured."""
unbroken_since = 0
"""The time since which there has always been a watch running."""
all_seen_since = 0
"""And since which no call that could share memory with NumPy has gone unseen."""


class _Chosen(threading.local):
    recordings: tuple[Recording, ...] = ()


_chosen = _Chosen()


def add(recording: Recording) -> None:
    global unbroken_since
    recording.started = next(clock)
    if not running:
        unbroken_since = recording.started
        note_calls_unseen()
    running.append(recording)
    report_to((*own(), recording))
    _merge_options()


def remove(recording: Recording) -> None:
    recording.stopped = True
    running.remove(recording)
    report_to(own())
    _merge_options()


def set_paused(paused: bool) -> None:
    global is_paused
    is_paused = paused


def note_calls_unseen() -> None:
    global all_seen_since
    all_seen_since = next(clock)


def _merge_options() -> None:
    global options
    wanted = (astuple(recording.options) for recording in running)
    options = Options(*map(any, zip(*wanted, strict=True)))


def own() -> tuple[Recording, ...]:
    """The watches that this thread started, or was started under."""
    return tuple([recording for recording in _chosen.recordings if not recording.stopped])


def report_to(recordings: tuple[Recording, ...]) -> None:
    _chosen.recordings = recordings


def audience() -> tuple[Recording, ...]:
    """A thread with no watch of its own, as in a pool, may be working for any of them."""
    chosen = _chosen.recordings
    return chosen if len(chosen) == 1 and not chosen[0].stopped else own() or tuple(running)


def is_recording() -> bool:
    return bool(running) and not (
        is_paused or torch.compiler.is_compiling() or modes.is_jit_tracing()
    )


def safely(
    work: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Result | None:
    """Do gradwatch's own work: no mode sees it, no thread disturbs it, and no failure escapes."""
    try:
        # Both are written in C, so no interrupt can come between entering and the block.
        with lock, modes.no_function_modes():
            return work(*args, **kwargs)
    except Exception as error:
        fault(error)
        return None


def fault(error: Exception) -> None:
    """Note a failure of gradwatch's own, so that the user's program can go on."""
    if _DEVICE_ERROR.match(str(error)):  # the program's, which every later wait raises again
        note_blind_spot("device_error")
        return
    if isinstance(error, StaleWriteError) or os.environ.get(STRICT_VARIABLE):
        raise error
    for recording in audience():
        recording.faults = recording.faults or [describe_fault(error)]


def note_blind_spot(key: str, call: Call | None = None) -> None:
    """Have the reports say what could not be seen, in the words of `blind_spot.KEY`."""
    for recording in audience():
        recording.blind_spots.setdefault(key, call)
