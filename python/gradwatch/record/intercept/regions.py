"""Stretches of a program that gradwatch steps out of, and knows only as one call."""

from collections.abc import Callable
from typing import Any

from gradwatch.record import watches
from gradwatch.record.calls import log
from gradwatch.record.calls.entries import Entry
from gradwatch.record.intercept import mode, unseen_calls
from gradwatch.record.saves import attention, live
from gradwatch.record.torch import modes, nodes
from gradwatch.trace.model import CUDA_GRAPH_OP, TRITON_OP

Function = Callable[..., Any]


class Region:
    def __init__(self, op: str) -> None:
        attention.tracer.stop()
        self._thread = log.here.log
        self.call = self._thread.compiled = unseen_calls.before_unseen_writes(op)
        self._place, self._first_node = mode.switch_off(), nodes.next_sequence_number()

    def leave(self) -> bool:
        """Returns whether the watch has lasted."""
        has_lasted = bool(self._thread.compiled and watches.running)
        self._thread.compiled = None
        mode.switch_back(self._place)
        if has_lasted:
            first, end = self._first_node, nodes.next_sequence_number()
            self._thread.add_unseen(Entry(self.call, first, end, modes.are_saves_hooked()))
            unseen_calls.after_unseen_writes(self.call)
            if live.exposed:
                attention.trace_lines()
        return has_lasted


_captures: list[Region] = []


def capture_begin(original: Function) -> Function:
    """Any kernel of gradwatch's would become part of the graph, and any wait would break it."""

    def begin(*args: Any, **kwargs: Any) -> Any:
        if mode.is_on() and (region := watches.safely(Region, CUDA_GRAPH_OP)):
            _captures.append(region)
        watches.set_paused(True)
        try:
            return original(*args, **kwargs)
        except BaseException:
            resume()
            raise

    return begin


def capture_end(original: Function) -> Function:
    def end(*args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        finally:
            resume()
            _note_unseen(CUDA_GRAPH_OP)

    return end


def resume() -> None:
    watches.set_paused(False)
    while _captures:
        watches.safely(_captures.pop().leave)


def replay(original: Function) -> Function:
    def run(*args: Any, **kwargs: Any) -> Any:
        _note_unseen(CUDA_GRAPH_OP)
        return original(*args, **kwargs)

    return run


def triton_launch(original: Function) -> Function:
    """To learn which tensors a kernel writes, all of them would have to be read twice."""

    def run(*args: Any, **kwargs: Any) -> Any:
        if not watches.options.deep:
            _note_unseen(TRITON_OP)
        return original(*args, **kwargs)

    return run


def _note_unseen(op: str) -> None:
    for recording in watches.audience():
        recording.unseen_regions.setdefault(op, {})
