"""The state that the parts of the recorder share."""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch.optim import Optimizer

from gradwatch.errors import StaleWriteError
from gradwatch.record import internals, variables
from gradwatch.record.coasting import Coasting
from gradwatch.record.graph import Graph, Spans
from gradwatch.record.ledger import Ledger
from gradwatch.record.lines import LineTracer
from gradwatch.record.polling import Poller
from gradwatch.trace.model import Call, Incident, Keeping, Memory, Save, Sight, Trouble, Verdict
from gradwatch.trace.recording import STRICT_VARIABLE, describe_fault, story_lines
from gradwatch.trace.variables import FrameVariables

if TYPE_CHECKING:
    from gradwatch.record.backward import Run
    from gradwatch.record.optimizers import Step


@dataclass(slots=True)
class Checkpoint:
    """The forward pass of a checkpointed function."""

    ledger: Ledger
    started: int
    read: set[int] = field(default_factory=set)
    unattached: list[Save] = field(default_factory=list)
    """What it read from outside, until there is a node to carry those saves."""

    def __del__(self) -> None:
        self.ledger.release(self.unattached, Verdict.GRAPH_DROPPED)


class ThreadState(threading.local):
    def __init__(self) -> None:
        self.watches = 0
        self.hooks = ExitStack()
        self.spans = Spans()
        self.step: Call | None = None
        self.resume: weakref.ref[Step] | None = None
        """The step for which the mode is off."""
        self.compiled: Call | None = None
        self.checkpoint: Checkpoint | None = None


class State:
    def __init__(self) -> None:
        self.ledger = Ledger()
        self.recordings = self.ledger.recordings
        self.graph = Graph(self.ledger)
        self.coasting = Coasting(self.graph)
        self.poller = Poller(self.ledger, self._accumulator)
        self.lines = LineTracer(self.poller, self.fault)
        self.thread = ThreadState()
        self.runs: list[Run] = []
        self.last_step: Call | None = None
        self.zeroed: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()
        """The optimizers whose `zero_grad` has run since their last step, by identity."""
        self.counted_steps: weakref.WeakKeyDictionary[Optimizer, Call] = weakref.WeakKeyDictionary()
        """The last step of each optimizer that was counted with no record of its writes."""
        self.explained: str | None = None
        """The error last explained, which may yet pass through enclosing calls."""

    def is_recording(self) -> bool:
        busy = torch.compiler.is_compiling() or internals.is_jit_tracing()
        return bool(self.recordings) and not busy

    def current_run(self) -> Run | None:
        if not self.runs or internals.running_node() is None:
            return None
        # A GPU's nodes run on a thread of the engine's, not on the one that called backward.
        own = threading.get_ident()
        return next((run for run in reversed(self.runs) if run.thread == own), self.runs[-1])

    def resume(self) -> None:
        """End a step that raised, and whose traceback still keeps it open."""
        step = self.thread.resume and self.thread.resume()
        if step:
            step.close()
            for recording in self.recordings:
                recording.paused = True

    def _accumulator(self, memory: Memory) -> Call | None:
        return next((run.call for run in self.runs[::-1] if run.accumulates_into(memory)), None)

    def report(self, incident: Incident) -> None:
        key = (incident.trouble, story_lines(incident))
        if any(key not in recording.incidents for recording in self.recordings):
            incident.frames = self._frames_of(incident)
        for recording in self.recordings:
            recording.add_incident(incident if len(self.recordings) == 1 else incident.copy())

    def _frames_of(self, incident: Incident) -> Sequence[FrameVariables]:
        """The incidents of one pass share one description."""
        known = (one for recording in self.recordings for one in recording.incidents.values())
        same_pass = (one.frames for one in known if one.backward is incident.backward is not None)
        return next(same_pass, None) or variables.describe_stack(sys._getframe())

    def count_again(self, call: Call) -> bool:
        """Count a harmless write without recording it. False if it has never been recorded."""
        counted = [recording.count_again(call) for recording in self.recordings]
        return all(counted)

    def announce_silent(self) -> None:
        for recording in self.recordings:
            announce, recording.on_silent = recording.on_silent, None
            if announce:
                announce()

    def stop_at_write(self, saves: list[Save]) -> None:
        """Raise if `--break` is on and one of these saves was just spoiled."""
        ledger = self.ledger
        stopping = [recording for recording in self.recordings if recording.options.break_on_write]
        spoiled = [
            save
            for save in dict.fromkeys(saves)
            if save.keeping is Keeping.CHECKED
            and ledger.live.get(save)
            and save not in ledger.unconfirmed
            and (save.hits[-1].bumped or save.hits[-1].changed)
            and save.hits[-1].write.sight is Sight.CALL
        ]
        if stopping and spoiled:
            for save in spoiled:
                self.report(ledger.incident(Trouble.STOPPED, save))
            raise StaleWriteError(stopping[-1].stop_message())

    def fault(self, error: Exception) -> None:
        """Note a failure of gradwatch's own, so that the user's program can go on."""
        if isinstance(error, StaleWriteError) or os.environ.get(STRICT_VARIABLE):
            raise error
        for recording in self.recordings:
            recording.faults = recording.faults or [describe_fault(error)]

    def guarded(self) -> _Guard:
        """For gradwatch's own work: no mode sees it, and no failure escapes."""
        return _Guard(self)


class _Guard:
    __slots__ = ("_modes_off", "_state")

    def __init__(self, state: State) -> None:
        self._state = state
        self._modes_off = internals.no_function_modes()

    def __enter__(self) -> None:
        self._modes_off.__enter__()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        self._modes_off.__exit__(None, None, None)
        if isinstance(error, Exception):
            self._state.fault(error)
            return True
        return False
