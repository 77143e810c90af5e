"""Starting and stopping recordings. One recorder serves them all, so history carries across."""

import os

import torch

from gradwatch.record import custom_nodes, lines, namespaces, stacks
from gradwatch.record.mode import Mode
from gradwatch.record.namespaces import Namespace
from gradwatch.record.patches import Patches
from gradwatch.record.state import State
from gradwatch.trace.model import UNKNOWN_OP, Keeping, Sight, Trouble
from gradwatch.trace.recording import Options, Recording, story_lines

state = State()
_mode = Mode(state)
_patches = Patches(_mode)


def start(recording: Recording, namespace: Namespace) -> None:
    with state.guarded():
        state.coasting.stop()
    recording.started = next(stacks.clock)
    recording.torch_version = str(torch.__version__)
    state.recordings.append(recording)
    _merge_options()
    if len(state.recordings) == 1:
        with state.guarded():
            _patches.install()
            state.poller.reset()
            state.lines.budget, state.lines.alone = lines.BUDGET, True
            if state.ledger.live:
                namespaces.review_live_saves(state.ledger, namespace)
                state.poller.everything(stacks.capture(UNKNOWN_OP), Sight.UNWATCHED)
                state.ledger.fresh_hits.clear()
    state.thread.watches += 1
    if state.thread.watches == 1:
        _mode.switch_on()
        state.thread.hooks.enter_context(custom_nodes.watching_creation(state))
    if state.ledger.exposed:
        state.lines.start()


def stop(recording: Recording, namespace: Namespace) -> None:
    if recording not in state.recordings:  # in a forked child
        return
    try:
        with state.guarded():
            state.coasting.stop()
            state.lines.settle()
            state.lines.stop()
            state.poller.everything(stacks.capture(UNKNOWN_OP))
            namespaces.learn_names(namespace)
            _add_latent(recording)
    finally:
        state.recordings.remove(recording)
        _merge_options()
        state.thread.watches -= 1
        if state.thread.watches <= 0:
            _leave_thread()
        if not state.recordings:
            _patches.remove()


def learn_names(namespace: Namespace) -> None:
    with state.guarded():
        namespaces.learn_names(namespace)


def _leave_thread() -> None:
    thread = state.thread
    thread.watches, thread.step, thread.resume, thread.compiled = 0, None, None, None
    thread.hooks.close()
    _mode.switch_off()


def _merge_options() -> None:
    wanted = [recording.options for recording in state.recordings]
    state.ledger.options = Options(
        break_on_write=any(options.break_on_write for options in wanted),
        deep=any(options.deep for options in wanted),
        values=any(options.values for options in wanted),
    )


def _add_latent(recording: Recording) -> None:
    """Note the stale tensors that this recording made, and that no backward has asked for."""
    ledger = state.ledger
    found = list(recording.incidents.values())
    reported = {one.save for first in found for one in (first, *first.also)}
    lines_reported = {key[1] for key in recording.incidents}
    for save in list(ledger.touched):
        certain = save.keeping is Keeping.CHECKED and save not in ledger.unconfirmed
        if certain and save not in reported:
            incident = ledger.incident(Trouble.LATENT, save)
            is_new = incident.writes and incident.writes[0].call.time > recording.started
            if is_new and incident.node and story_lines(incident) not in lines_reported:
                recording.add_incident(incident)


def _leave_forked_child() -> None:
    """A DataLoader worker has no one to report to."""
    if state.recordings:
        state.recordings.clear()
        state.lines.stop()
        _patches.remove()
        _leave_thread()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_forked_child)
