"""`torch.compile`: stepping out of its way, or under `--eager` switching it off."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from gradwatch.record import watches
from gradwatch.record.calls import log
from gradwatch.record.intercept import mode
from gradwatch.record.intercept.regions import Region
from gradwatch.record.intercept.rehearsal import Rehearsal
from gradwatch.record.torch import compiler, entrances
from gradwatch.trace.frames import instruction_key
from gradwatch.trace.model import COMPILED_OP

Function = Callable[..., Any]


class _CompiledCall(Region):
    def __init__(self, frame: int) -> None:
        super().__init__(COMPILED_OP)
        self.frame = frame
        self.rehearsal: Rehearsal | None = None
        """Of the last graph that the compiler traced in it."""


_running: dict[log.ThreadLog, _CompiledCall] = {}


def forget_running() -> None:
    """With the wrapper gone, a compiled call that is under way ends unseen."""
    _running.clear()


def switch(unpatch: Callable[[], None], patch: Callable[[], None], original: Function) -> Function:
    """Step out of a compiled call, so that the compiler sees what it would see unwatched."""

    def enter(thread: log.ThreadLog, frame: int) -> None:
        region = _running[thread] = _CompiledCall(frame)
        unpatch()
        for recording in watches.audience():
            places = recording.unseen_regions.setdefault(COMPILED_OP, {})
            places.setdefault(instruction_key(region.call), region.call)

    def leave(thread: log.ThreadLog) -> bool:
        if has_lasted := _running.pop(thread).leave():
            patch()
        return has_lasted

    def set_callback(callback: Any) -> Any:
        if callback is None and not _running:  # PyTorch often switches the compiler off
            return original(callback)
        frame, thread = sys._getframe(1), log.here.log
        if region := _running.get(thread):
            if region.frame == id(frame) and watches.safely(leave, thread) and region.rehearsal:
                region.rehearsal.explain(sys.exception())
        elif callback is not None and entrances.is_compiled_entry(frame) and mode.is_on():
            if watches.options.eager and not compiler.is_needed_by(frame.f_back):
                compiler.allow_no_graph()
                return original(None)
            watches.safely(enter, thread, id(frame))
        return original(callback)

    entrances.hide_from_compiler(set_callback)
    return set_callback


def create_node(original: Function) -> Function:
    def create(tracer: Any, *args: Any, **kwargs: Any) -> Any:
        node = original(tracer, *args, **kwargs)
        if (region := _running.get(log.here.log)) and compiler.is_outermost(tracer):
            watches.safely(_note_node, region, tracer, node)
        return node

    return create


def _note_node(region: _CompiledCall, tracer: Any, node: torch.fx.Node) -> None:
    if not (region.rehearsal and region.rehearsal.graph is node.graph):
        region.rehearsal = Rehearsal(node.graph, region.call)
    region.rehearsal.note(node, tuple(compiler.traced_frames(tracer)))
