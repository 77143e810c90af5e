"""Errors from outside autograd: over a `.grad` that is None, or a weight that can have none."""

import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import FrameType
from weakref import ref

from torch import Tensor

from gradwatch.record.calls import log, stacks
from gradwatch.record.cuts import passes, sketches, starving
from gradwatch.record.passes import running
from gradwatch.record.saves import alarms, graph, refused, variables
from gradwatch.record.torch import entrances, nodes, tensors
from gradwatch.record.watches import clock
from gradwatch.trace import graphs
from gradwatch.trace.cuts import key_of
from gradwatch.trace.frames import line_key, traceback_entries
from gradwatch.trace.incident import Incident
from gradwatch.trace.model import GRADIENT_OP, STEP_OP, Call, IncidentKind, Node, Save

_last_read: tuple[Call, Callable[[], Incident | None]] | None = None
"""With the way to explain it. That holds no leaf even weakly, as `swap_tensors` would refuse it."""


def note_read(tensor: Tensor, caller: FrameType) -> None:
    """The user's code has read a `.grad` that is None."""
    global _last_read
    _last_read = None
    if not tensor.requires_grad:
        read = stacks.capture(GRADIENT_OP, caller)
        _last_read = read, partial(_not_required, refused.as_made(tensor, read), read)
    # Asking for the node of a view that has been written would rebuild it.
    elif tensors.base(tensor) is not tensor or nodes.of(tensor) is not None:
        read, owner = stacks.capture(GRADIENT_OP, caller), ref(tensor)
        _last_read = None if tensor.retains_grad else (read, lambda: _not_a_leaf(owner(), read))
    elif passes.followed and passes.followed[-1].run.call.time == log.here.log.last_pass_at:
        read = stacks.capture(GRADIENT_OP, caller)
        _last_read = read, partial(_cut_off, sketches.leaf(tensor), read)


def explain(error: BaseException, since: int) -> None:
    """For the exception that ended a watch which began at that time."""
    levels, incident = traceback_entries(error.__traceback__)[::-1], None
    frames = tuple((one.tb_frame.f_code, one.tb_lasti) for one in levels)
    if levels and (optimizer := entrances.refused_by_scaler(error, levels[0].tb_frame)):
        step = Call(next(clock), STEP_OP, frames, None)
        if passes.followed:
            passes.note_step(step, optimizer)
        starving.at_step(optimizer, step)
    elif (
        levels and (weight := entrances.refused_by_optimizer(error, levels[0].tb_frame)) is not None
    ):
        incident = _not_a_leaf(weight, Call(next(clock), "Optimizer", frames, None), str(error))
    elif _last_read and _last_read[0].time > since and _has_tripped_on(_last_read[0], error):
        incident = _last_read[1]()
    if incident:
        incident.frames = variables.describe_stack(levels[0].tb_frame)
        alarms.report(incident)


def _not_required(save: Save, read: Call) -> Incident:
    last = next(reversed(running.recent), None)
    return Incident(IncidentKind.NOT_REQUIRED, save=save, refused=read, previous_pass=last)


def _not_a_leaf(tensor: Tensor | None, use: Call, message: str | None = None) -> Incident | None:
    if tensor is None or (real := nodes.of(tensor)) is None:
        return None
    return Incident(IncidentKind.NOT_LEAF, graph.record([real])[0], refused=use, message=message)


def _cut_off(leaf: Node, read: Call) -> Incident | None:
    """Its values went into the last pass's loss. Whether a cut lay on every way is for later."""
    last = replace(passes.followed[-1], wanted=[leaf])
    if key_of(leaf) not in map(key_of, graphs.reachable(last.roots)):
        return None
    return Incident(IncidentKind.NO_GRADIENT, last.roots[0], backward=last, refused=read)


def _has_tripped_on(read: Call, error: BaseException) -> bool:
    """Python refused to work with a None, on the line that read it."""
    is_about_none = isinstance(error, TypeError | AttributeError) and "NoneType" in str(error)
    return is_about_none and line_key(read) in {
        (one.filename, line)
        for one in traceback.extract_tb(error.__traceback__)
        for line in range(one.lineno or 0, (one.end_lineno or 0) + 1)
    }
