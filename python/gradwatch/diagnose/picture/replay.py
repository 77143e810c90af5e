"""The steps of the replay: the graph grows line by line, writes land, and backward walks."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from math import ceil

from gradwatch.diagnose.picture.history import History, is_located
from gradwatch.diagnose.picture.selection import Selection
from gradwatch.diagnose.picture.tables import Tables
from gradwatch.diagnose.source import names, syntax
from gradwatch.format import types as fmt
from gradwatch.format.types import present
from gradwatch.trace import graphs
from gradwatch.trace.frames import instruction_key
from gradwatch.trace.incident import Incident
from gradwatch.trace.model import (
    Call,
    IncidentKind,
    KeptAs,
    Memory,
    Node,
    RecordedPass,
    Save,
    Write,
)
from gradwatch.wording import code, listing, say, shorten

MOST_STEPS_PER_PASS = 40
MOST_FORWARD_STEPS = 200


@dataclass(eq=False)
class Beat:
    time: float
    call: Call | None
    nodes: list[Node] = field(default_factory=list)
    writes: list[Write] = field(default_factory=list)
    backward: RecordedPass | None = None
    fails: bool = False
    spans_lines: bool = False


def shown_saves(node: Node) -> list[Save]:
    """Without guesses that came to nothing, and the tensors that PyTorch made of Python numbers."""
    return [save for save in node.saves if save.hits or not _is_incidental(save)]


def _is_incidental(save: Save) -> bool:
    if save.kept_as in (KeptAs.GUESSED, KeptAs.REREAD):
        return True
    memory, call = save.memory, save.call
    internal = not (memory.origin or memory.owners or (call and memory.address in call.arguments))
    return internal and save.region.shape == () and not save.requires_grad


class Replay:
    def __init__(self, selection: Selection, history: History, tables: Tables) -> None:
        self._selection, self._history, self._tables = selection, history, tables
        self._namer = tables.namer
        beats = self._forward_beats()
        for backward in selection.backwards:
            beats += self._backward_beats(backward)
        self.beats = sorted(beats, key=lambda beat: beat.time)
        self.made: dict[Node, int] = {}
        self.written: dict[Write, int] = {}
        self.visited: dict[Node, list[int]] = defaultdict(list)
        for index, beat in enumerate(self.beats):
            self.written.update(dict.fromkeys(beat.writes, index))
            for node in beat.nodes:
                if beat.backward:
                    self.visited[node].append(index)
                else:
                    self.made[node] = index

    def visit(self, node: Node | None, backward: RecordedPass | None) -> int | None:
        steps = self.visited.get(node, []) if node else []
        return next((step for step in steps if self.beats[step].backward is backward), None)

    def changes(self, save: Save) -> list[fmt.ValuesAfter]:
        kept = (hit for hit in save.hits if hit.write in self.written)
        by_step = {self.written[hit.write]: hit.values for hit in kept if hit.values}
        return [{"step": step, "values": values} for step, values in by_step.items()]

    def notice(self) -> str | None:
        """A loop's earlier passes are only counted."""
        by_line: dict[object, list[RecordedPass]] = defaultdict(list)
        for one in self._selection.backwards:
            by_line[instruction_key(one.run.call)].append(one)
        passes = [
            say("replay.pass", number=one.count - one.skipped_since, backward=code(label))
            for shown in by_line.values()
            if max(one.count for one in shown) > len(shown)
            for one in shown
            if one.executing
            if (label := self._namer.expression(one.run.call) or names.translated(one.run.call.op))
        ]
        return say("replay.only", passes=listing(passes)) if passes else None

    def _call_ends(self) -> dict[Call, float]:
        """A custom Function saves, and writes by `mark_dirty`, after the calls within it."""
        ends: dict[Call, float] = {}
        latest: dict[Memory, float] = {}
        reached: dict[tuple[Memory, int], float] = {}
        counted = [w for w in self._history.writes if w.after > w.before and not w.own_counter]
        for write in sorted(filter(is_located, counted), key=lambda write: write.before):
            if (inner := latest.get(write.memory, 0)) > write.call.time:
                ends[write.call] = inner + 0.125
            latest[write.memory] = ends.get(write.call, write.call.time)
            reached[write.memory, write.after] = latest[write.memory]
        for node in self._selection.nodes:
            if (call := node.call) and call.op.endswith(".apply"):
                saves = (save for save in node.saves if save.kept_as is KeptAs.CHECKED)
                inner = max((reached.get((s.memory, s.version), 0) for s in saves), default=0)
                if inner > ends.get(call, call.time):
                    ends[call] = inner + 0.125
        return ends

    def _forward_beats(self) -> list[Beat]:
        by_time: dict[float, Beat] = {}
        ends = self._call_ends()
        for write in self._history.writes:
            call = write.call.step or write.call
            time = ends.get(call) or self._time_of(write, call)
            by_time.setdefault(time, Beat(time, call)).writes.append(write)
        for node in self._selection.nodes:
            time = max(self._selection.times[node], ends.get(node.call, 0) if node.call else 0)
            beat = by_time.setdefault(time, Beat(time, None))
            beat.call = beat.call or node.call
            beat.nodes.append(node)
        beats = sorted(by_time.values(), key=lambda beat: beat.time)
        lines = self._merged(beats, lambda _, last, beat: self._line(last) == self._line(beat))
        stride = ceil(len(lines) / MOST_FORWARD_STEPS)
        return self._merged(lines, lambda index, *_: index % stride > 0)

    def _merged(self, beats: list[Beat], joins: Callable[[int, Beat, Beat], bool]) -> list[Beat]:
        """A write keeps a step of its own, and no step reaches across a backward."""
        passes = [backward.run.call.time for backward in self._selection.backwards]
        merged = beats[:1]
        for index, beat in enumerate(beats[1:], 1):
            last = merged[-1]
            parted = any(last.time < time <= beat.time for time in passes)
            if parted or last.writes or beat.writes or not joins(index, last, beat):
                merged.append(beat)
            else:
                last.nodes += beat.nodes
                last.spans_lines |= self._line(last) != self._line(beat)
        return merged

    def _time_of(self, write: Write, call: Call) -> float:
        """An unobserved write came before the look that found it, and before its backward."""
        if is_located(write):
            return call.time
        incident = self._history.guilty.get(write)
        backward = incident.backward.run.call if incident and incident.backward else call
        return min(call.time, backward.time) - 0.75

    def _line(self, beat: Beat) -> object:
        site = self._namer.sites.of(beat.call)
        scopes = syntax.library_scopes(beat.call) if beat.call else []
        # A line that calls a whole model is one step for each of the model's parts.
        return site and (site.source, site.line, scopes[-2] if len(scopes) > 1 else None)

    def _backward_beats(self, backward: RecordedPass) -> list[Beat]:
        times = self._selection.times
        order = [
            node
            for node in graphs.engine_order(backward.executing)
            if node in times and not node.leaf
        ]
        failed = backward.failed_at if backward.failed_at in order else None
        if backward.error:
            order = order[: order.index(failed)] if failed else []
        call = backward.run.call
        size = max(ceil(len(order) / MOST_STEPS_PER_PASS), 1)
        parts = [order[start : start + size] for start in range(0, len(order), size)]
        beats, time = [], call.time - 0.5
        for part in parts:
            time = max([time, *(write.call.time + 0.5 for write in self._read_by(part, backward))])
            beats.append(Beat(time, call, part, backward=backward))
        if failed:
            within = [write for write in self._history.guilty if write.call.in_backward]
            time = max([call.time, *(write.call.time for write in within)])
            beats.append(Beat(time + 0.5, call, [failed], backward=backward, fails=True))
        return beats

    def _read_by(self, nodes: list[Node], backward: RecordedPass) -> list[Write]:
        """The writes within this pass, as by a hook, whose values these nodes went on to read."""
        return [
            write
            for write, incident in self._history.guilty.items()
            if incident.kind is IncidentKind.SILENT and incident.backward is backward
            if incident.node in nodes
            and is_located(write)
            and write.call.time > backward.run.call.time
        ]

    def to_json(self, ids: dict[Node, int], incidents: list[Incident]) -> list[fmt.Step]:
        passes = {backward: index for index, backward in enumerate(self._selection.backwards)}
        steps: list[fmt.Step] = []
        for beat in self.beats:
            unseen = beat.writes and not is_located(beat.writes[0])
            site = None if unseen else self._tables.location(beat.call).get("site")
            if beat.backward:
                text, neutral = self._backward_text(beat, incidents)
                visits = [ids[node] for node in beat.nodes]
                extra = present(backward=passes[beat.backward], visits=visits, fails=beat.fails)
            else:
                text, neutral = (
                    self._write_text(beat) if beat.writes else (self._forward_text(beat), None)
                )
                extra = {}
            phase: fmt.Phase = (
                "backward" if beat.backward else "write" if beat.writes else "forward"
            )
            steps.append(
                {"phase": phase, "text": text, **present(neutral_text=neutral, site=site), **extra}
            )
        return steps

    def _tensor(self, save: Save | None = None, write: Write | None = None) -> str:
        holder = save or write
        index = self._tables.tensor(holder.memory, save, write) if holder else 0
        return code(self._tables.tensors[index]["name"])

    def _saved_names(self, nodes: list[Node], read: bool = False) -> str:
        saves = (save for node in nodes for save in shown_saves(node) if not (read and save.unread))
        return listing(list(dict.fromkeys(map(self._tensor, saves))), 2)

    @staticmethod
    def _node_names(nodes: list[Node]) -> str:
        shown = [code(names.node_name(node)) for node in nodes if not node.leaf]
        return listing(shown) if 0 < len(shown) <= 2 else say("words.nodes", count=len(shown))

    def _forward_text(self, beat: Beat) -> str:
        nodes, site = self._node_names(beat.nodes), self._namer.sites.of(beat.call)
        if site is None or beat.call is None:
            return say("step.unwatched", nodes=nodes)
        scopes = syntax.library_scopes(beat.call)
        text = self._namer.module(scopes[-2].module) if len(scopes) > 1 else shorten(site.code)
        if beat.spans_lines:
            return say("step.forward_lines", code=code(text), nodes=nodes)
        tensors = self._saved_names(beat.nodes)
        key = "step.forward_saves" if tensors else "step.forward"
        return say(key, code=code(text), nodes=nodes, tensors=tensors)

    def _write_text(self, beat: Beat) -> tuple[str, str | None]:
        guilty = self._history.guilty
        writes = sorted(beat.writes, key=lambda write: write not in guilty)
        first = writes[0]
        tensors = list(dict.fromkeys(self._tensor(write=write) for write in writes))
        before, after = (
            self._history.versions(beat.writes[0])[0],
            self._history.versions(beat.writes[-1])[1],
        )
        counted = len({write.memory for write in writes}) == 1 and after > before
        words = {"writer": self._namer.writer(first), "before": before, "after": after}
        text = say(
            "step.write_versions" if counted else "step.write", tensors=listing(tensors, 2), **words
        )
        if first.call.time >= self._history.end_of_turn:
            text = say("step.later", text=text)
        node = guilty[first].node if first in guilty and len(tensors) == 1 else None
        return (
            (say("step.write_stale", text=text, node=code(names.node_name(node))), text)
            if node
            else (text, None)
        )

    def _backward_text(self, beat: Beat, incidents: list[Incident]) -> tuple[str, str | None]:
        nodes = self._node_names(beat.nodes)
        if not beat.fails:
            tensors = self._saved_names(beat.nodes, read=True) if len(beat.nodes) == 1 else ""
            return say(
                "step.visit_reads" if tensors else "step.visit", nodes=nodes, tensors=tensors
            ), None
        neutral = say("step.reaches", node=nodes)
        for incident in incidents:
            if (
                incident.kind is IncidentKind.VERSION
                and incident.backward is beat.backward
                and incident.save
            ):
                words = {"version": incident.save.version, "found": incident.found_version}
                return say(
                    "step.fails", node=nodes, tensor=self._tensor(incident.save), **words
                ), neutral
        return say("step.fails_other", node=nodes), neutral
