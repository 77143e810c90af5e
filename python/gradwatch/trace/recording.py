"""What one watched cell or block keeps. Its size is bounded however long the block runs."""

import os
import traceback
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, fields, replace
from functools import cached_property

from gradwatch.settings import Settings
from gradwatch.trace.cuts import Starved
from gradwatch.trace.excuses import Excuses
from gradwatch.trace.frames import instruction_key, library_frame, line_key, line_of
from gradwatch.trace.harm import Excuse
from gradwatch.trace.incident import Incident
from gradwatch.trace.model import Call, IncidentKind, KnownBy, Node, RecordedPass, Verdict, Write
from gradwatch.trace.processes import Child, Follower
from gradwatch.trace.versions import remember_files

_UNRAISED = (IncidentKind.SILENT, IncidentKind.NAN)
STRICT_VARIABLE = "GRADWATCH_STRICT"
"""Set it to have gradwatch's own faults raised, as its tests do."""

MOST_BACKWARDS = 12
MOST_OPERATIONS = 400
MOST_LOOSE_NODES = 2000
MOST_ALIKE = 200
MOST_PROCESSES = 64
WRITES_PER_OPERATION = 400
MEGABYTE = 1 << 20
MEGABYTES_TO_MEASURE = 256
MEGABYTES_TO_KEEP_GOING = 4096
"""How much the copies of saved values may hold at a time, unless the project says."""
_UNHELD = Verdict.UNHELD  # Python 3.11 is slow to find an enum's member
_HARMLESS = (Verdict.UNSAVED, Verdict.BACKWARD_DONE, Verdict.GRAPH_DROPPED)


@dataclass(frozen=True)
class Options:
    break_on_write: bool = False
    deep: bool = False
    values: bool = False
    keep_going: bool = False
    nan: bool = False
    eager: bool = False

    @classmethod
    def among(cls, parsed: object) -> "Options":
        """Those of a host's parsed options that have the same names."""
        return cls(*(getattr(parsed, one.name) for one in fields(cls)))


@dataclass(slots=True, eq=False)
class Operation:
    """The writes of one expression that met the same state."""

    call: Call
    verdict: Verdict
    count: int = 1
    shared: int = 0
    """How many of those calls another operation counts too, as a step's weights and biases do."""
    writes: deque[Write] = field(default_factory=lambda: deque(maxlen=WRITES_PER_OPERATION))


def describe_fault(error: Exception) -> str:
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} ({os.path.basename(place.filename)}:{place.lineno})"


@dataclass(slots=True)
class PassCount:
    count: int = 0
    latest_time: int = 0

    def add(self, backward: RecordedPass | None) -> None:
        time = backward.run.call.time if backward else self.latest_time + 1
        self.count, self.latest_time = self.count + (time != self.latest_time), time


def operation_key(write: Write, verdict: Verdict) -> Hashable:
    call = write.call.step or write.call
    return instruction_key(call), call.op, verdict


def story_lines(incident: Incident) -> Hashable:
    """Its saving line and its writing line. One call of a library may hold several bugs."""
    if found := incident.difference:
        return line_key(found.call), line_key(found.start)
    source = incident.save or incident.node
    return line_key(source.call if source else None), writing_line(incident)


def writing_line(incident: Incident) -> Hashable:
    writer = incident.writes[0].call if incident.writes else None
    # A range of lines goes by the call that ends it, which may be a write of its own.
    is_range = writer is not None and incident.writes[0].known_by is KnownBy.WINDOW
    return line_key(writer), line_of(library_frame(writer and (writer.step or writer))), is_range


@dataclass(eq=False)
class Recording:
    options: Options = field(default_factory=Options)
    on_silent: Callable[[], None] | None = None
    stop_message: Callable[[], str] = str
    after_the_fact: bool = False
    started: int = 0
    stopped: bool = False
    torch_version: str = ""
    incidents: dict[tuple[IncidentKind, Hashable], Incident] = field(default_factory=dict)
    backwards: dict[Hashable, RecordedPass] = field(default_factory=dict)
    operations: dict[Hashable, Operation] = field(default_factory=dict)
    loose_nodes: deque[Node] = field(default_factory=lambda: deque(maxlen=MOST_LOOSE_NODES))
    """The results of forward calls since the last backward."""
    starved: list[Starved] = field(default_factory=list)
    spoiled_weights: list[Node] = field(default_factory=list)
    """Those that were not finite when the watch stopped, or else a GradScaler's loss."""
    spoiled_gradients: list[Node] = field(default_factory=list)
    has_collapsed_scale: bool = False
    """That of a GradScaler, which has gone on skipping steps."""
    passes: int = 0
    nodes_recorded: int = 0
    has_large_model: bool = False
    unlisted_writes: int = 0
    unwatched_nodes: bool = False
    blind_spots: dict[str, Call | None] = field(default_factory=dict)
    """What could not be checked, each as the key of its notice, with the call that it names."""
    unseen_regions: dict[str, dict[Hashable, Call]] = field(default_factory=dict)
    """For compiled code, CUDA graphs and Triton, by op: a call from each place that is known."""
    faults: list[str] = field(default_factory=list)
    """gradwatch's own failures."""
    settings: Settings = field(default_factory=Settings)
    most_bytes_copied: int = 0
    spoiled_passes: dict[Hashable, PassCount] = field(default_factory=dict)
    """For each saving line, the passes in which it had a silent incident."""
    follower: Follower | None = None
    unwatched_processes: list[Child] = field(default_factory=list)
    _last_writer: Call | None = None

    @cached_property
    def excuses(self) -> Excuses:
        return Excuses(self.settings, self._seen_writers, self._known_incidents)

    def _known_incidents(self) -> list[Incident]:
        return [*self.incidents.values()]

    def _seen_writers(self) -> list[Call]:
        latest = (o.writes[-1] for o in self.operations.values() if o.verdict is Verdict.SAVED)
        return [write.call for write in latest if write.known_by is KnownBy.CALL]

    @property
    def copy_budget(self) -> int:
        """In bytes."""
        usual = MEGABYTES_TO_KEEP_GOING if self.options.keep_going else MEGABYTES_TO_MEASURE
        chosen = self.settings.copy_budget_mb
        return int((usual if chosen is None else chosen) * MEGABYTE)

    @property
    def alarmed(self) -> bool:
        return not all(found.is_note for found in self.incidents.values())

    @property
    def ran_past_an_alarm(self) -> bool:
        alarms = (found for found in self.incidents.values() if not found.is_note)
        return any(found.kind in _UNRAISED or found.rescued for found in alarms)

    @property
    def is_empty(self) -> bool:
        return not (self.incidents or self.backwards or self.operations or self.loose_nodes)

    def add_backward(self, backward: RecordedPass) -> None:
        if not self.passes:
            remember_files()
            if self.follower:
                self.follower.note_first_pass()
        key = instruction_key(backward.run.call)
        previous = self.backwards.pop(key, None)
        if previous:
            backward.count = previous.count + 1
            # A finding may keep it, and from now on it stands for no later pass.
            previous.count, previous.skipped_since = previous.count - previous.skipped_since, 0
        elif len(self.backwards) >= MOST_BACKWARDS:
            del self.backwards[next(iter(self.backwards))]
        self.backwards[key] = backward
        self.passes += 1
        self.loose_nodes.clear()

    def add_unwatched_process(self, child: Child) -> None:
        known = self.unwatched_processes
        if child not in known and (len(known) < MOST_PROCESSES or child.is_sure_to_train):
            known.append(child)

    def count_skipped_pass(self, site: Hashable) -> None:
        self.passes += 1
        if recorded := self.backwards.get(site):
            recorded.count += 1
            recorded.skipped_since += 1

    def add_writes(self, call: Call, by_verdict: dict[Verdict, list[Write]]) -> None:
        call = call.step or call
        site = instruction_key(call)
        for verdict, writes in by_verdict.items():
            self._add_to_operation(call, site, verdict, writes)

    def _add_to_operation(
        self, call: Call, site: Hashable, verdict: Verdict, writes: list[Write]
    ) -> None:
        if verdict is _UNHELD:  # most likely as when this line's graphs were recorded
            for known in _HARMLESS:
                if (site, call.op, known) in self.operations:
                    verdict = known
                    break
        operation = self.operations.get(key := (site, call.op, verdict))
        if operation is None:
            if len(self.operations) >= MOST_OPERATIONS:
                self.unlisted_writes += len(writes)
                return
            operation = self.operations[key] = Operation(call, verdict)
            operation.shared += call is self._last_writer
        elif operation.call is not call:
            operation.call = call
            operation.count += 1
            operation.shared += call is self._last_writer
        self._last_writer = call
        operation.writes.extend(writes)

    def excuse_in_hindsight(self) -> None:
        """A write that had only a range of lines may since have been traced to an ignored one."""
        for one in self.incidents.values():
            has_window = any(write.known_by is KnownBy.WINDOW for write in one.writes)
            if has_window and not one.excuse and self.excuses.ignores_all(one):
                one.excuse = Excuse.IGNORED

    def is_news(self, incident: Incident) -> bool:
        known = self.incidents.get((incident.kind, story_lines(incident)))
        return known is None or incident.gravity > known.gravity

    def add_incident(self, incident: Incident) -> None:
        """Incidents with the same saving and writing lines become one, with a count."""
        lines = story_lines(incident)
        if incident.kind is IncidentKind.SILENT and incident.save:
            line = line_key(incident.save.call)
            self.spoiled_passes.setdefault(line, PassCount()).add(incident.backward)
        raised = self.incidents.get((IncidentKind.VERSION, lines))
        if raised and incident.kind is IncidentKind.NEXT_VERSION:
            first = raised
        else:
            first = self.incidents.setdefault((incident.kind, lines), incident)
        if first is incident:
            return
        harm = first.harm.and_then(incident.harm) if first.harm and incident.harm else first.harm
        if incident.kind is first.kind and incident.gravity > first.gravity:
            self.incidents[incident.kind, lines] = incident
            incident.count, incident.passes = first.count + 1, first.passes
            incident.passes += incident.backward is not first.backward
            if harm and incident.harm:
                incident.harm = replace(harm, spoiled=incident.harm.spoiled)
            return
        first.count, first.harm = first.count + 1, harm
        if first.excuse and incident.excuse not in (None, Excuse.ROUNDING):
            first.excuse = incident.excuse
        if incident.backward is first.backward and len(first.also) < MOST_ALIKE:
            first.also.append(incident)
        elif incident.backward and first.latest_pass is not incident.backward.run:
            first.latest_pass = incident.backward.run
            first.passes += incident.backward is not first.backward
