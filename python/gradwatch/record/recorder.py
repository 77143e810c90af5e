"""Starting and stopping watches. They share one log, so history carries from cell to cell."""

import os
import threading
from contextlib import ExitStack

import torch

from gradwatch.record import watches
from gradwatch.record.calls import log, stacks
from gradwatch.record.cuts import passes, starving
from gradwatch.record.intercept import chores, mode, optimizers, patches, unseen_calls
from gradwatch.record.nans import forward, weights
from gradwatch.record.passes import missing_gradients, running
from gradwatch.record.saves import alarms, attention, graph, live, names, polling
from gradwatch.record.saves.names import Namespace
from gradwatch.trace.freezing import freeze
from gradwatch.trace.model import UNKNOWN_OP, KnownBy
from gradwatch.trace.recording import Recording

_joined: dict[Recording, tuple[int, ExitStack]] = {}
"""The watches that brought the mode to their thread, each with that thread and the way out."""


def start(recording: Recording) -> None:
    recording.torch_version = str(torch.__version__)
    with watches.lock:
        watches.add(recording)
        watches.safely(_begin, is_first=len(watches.running) == 1)
        if not mode.is_on():
            _joined[recording] = threading.get_ident(), (way_out := ExitStack())
            way_out.callback(_leave_thread)
            way_out.enter_context(unseen_calls.watching_custom_nodes())
        mode.join_thread()
    if live.exposed:
        attention.trace_lines()


def _begin(is_first: bool) -> None:
    if is_first:
        patches.install()
        running.reset()
        live.reset()
        passes.reset()
        polling.everything(stacks.capture(UNKNOWN_OP), KnownBy.UNWATCHED)
    attention.begin_watch()
    starving.begin_watch()
    chores.begin_watch()
    forward.review()


def stop(recording: Recording, namespace: Namespace, error: BaseException | None) -> None:
    if recording not in watches.running:  # in a forked child
        return
    try:
        watches.safely(_conclude, recording, namespace, error)
        watches.safely(freeze, recording)
    finally:
        with watches.lock:
            watches.remove(recording)
            starving.end_watch(recording)
            forward.review()
            _hand_over_thread(recording)
            if not watches.running:
                patches.remove()


def _conclude(recording: Recording, namespace: Namespace, error: BaseException | None) -> None:
    attention.tracer.stop()
    if error:
        missing_gradients.explain(error, recording.started)
    polling.everything(stacks.capture(UNKNOWN_OP))
    variables = _bring_up_to_date(recording, namespace)
    alarms.add_latent(recording)
    recording.excuse_in_hindsight()
    weights.look(recording, variables, namespace)


def bring_up_to_date(recording: Recording, namespace: Namespace) -> None:
    """For a report on a watch that is still running."""
    watches.safely(_bring_up_to_date, recording, namespace)


def _bring_up_to_date(recording: Recording, namespace: Namespace) -> names.Variables:
    graph.search(log.here.log)
    alarms.draw_live_graphs(recording)
    if recording.is_empty:
        return []
    names.learn(variables := names.shown_by(recording, names.variables_in(namespace)))
    return variables


def _hand_over_thread(recording: Recording) -> None:
    """A watch that is stopped from elsewhere leaves its thread at that thread's next call."""
    thread, way_out = _joined.pop(recording, (None, None))
    if way_out and thread == threading.get_ident():
        if later := [one for one in watches.own() if one.started > recording.started]:
            _joined[later[0]] = thread, way_out
        else:
            way_out.close()
    if not watches.running:
        _leave_thread()


def _leave_thread() -> None:
    mode.leave_thread()
    optimizers.forget_steps()
    log.here.log.forget_open_calls()


def _leave_forked_child() -> None:
    """A DataLoader worker has no one to report to."""
    watches.lock._at_fork_reinit()
    for recording in watches.running[:]:
        watches.remove(recording)
        _hand_over_thread(recording)
        attention.tracer.stop()
        patches.remove()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_forked_child)
