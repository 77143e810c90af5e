"""The version history: the in-place operations, and the writes that a report keeps of them."""

from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator
from math import inf

from gradwatch.diagnose.picture.selection import Selection
from gradwatch.diagnose.picture.tables import Tables
from gradwatch.diagnose.source import names, syntax
from gradwatch.format import types as fmt
from gradwatch.format.types import present
from gradwatch.trace.incident import Incident
from gradwatch.trace.model import STEP_OP, Call, IncidentKind, KnownBy, Memory, Verdict, Write
from gradwatch.trace.recording import Operation, Recording, operation_key
from gradwatch.wording import code, say

MOST_WRITES = 400


def _is_by_user(write: Write) -> bool:
    """Each run of the user's expression makes it once, which a library's loop does not."""
    call = write.call
    by_module = call.scope is not None and call.scope.module.inplace
    return bool(syntax.is_direct(call) or call.step or call.op == STEP_OP or by_module)


def is_housekeeping(operation: Operation) -> bool:
    """A library's write to a tensor that nothing ever saved, such as a layer's initialisation."""
    return operation.verdict is Verdict.UNSAVED and not _is_by_user(operation.writes[-1])


def count_writes(operations: Collection[Operation]) -> int:
    """Without housekeeping, but with the first run of a write that later runs find saved."""
    told = {_expression(one) for one in operations if not is_housekeeping(one)}
    return sum(one.count - one.shared for one in operations if _expression(one) in told)


def _expression(operation: Operation) -> Hashable:
    return operation_key(operation.writes[-1], Verdict.SAVED)


def is_located(write: Write) -> bool:
    return write.known_by not in (KnownBy.WINDOW, KnownBy.UNWATCHED)


def _single_runs(operations: list[Operation]) -> list[Write]:
    """The writes of expressions that ran once. A loop's earlier turns are not replayed."""
    keys = {operation: _expression(operation) for operation in operations}
    runs: Counter[object] = Counter()
    for operation, key in keys.items():
        runs[key] += operation.count - operation.shared
    return [
        write
        for operation in operations
        if runs[keys[operation]] == 1
        for write in operation.writes
    ]


def _end_of_turn(writes: list[Write], selection: Selection) -> float:
    """When a loop's writes begin to repeat, if it went on after the last pass that is drawn."""
    drawn = selection.backwards[-1] if selection.backwards else None
    if not (drawn and drawn.skipped_since):
        return inf
    callers: dict[object, Call] = {}
    forward = set()
    for write in sorted(writes, key=lambda write: write.call.time):
        call, expression = write.call.step or write.call, operation_key(write, Verdict.SAVED)
        if call.time <= drawn.run.call.time:
            forward.add(expression)
        elif (
            expression in forward
            or callers.setdefault((expression, write.memory), call) is not call
        ):
            return call.time
    return inf


class History:
    def __init__(
        self, recording: Recording, incidents: list[Incident], selection: Selection
    ) -> None:
        self.guilty: dict[Write, Incident] = {}
        for incident in reversed([one for first in incidents for one in (first, *first.also)]):
            self.guilty.update(dict.fromkeys(incident.writes, incident))
        self._operations = list(recording.operations.values())
        self._operation_of = {
            w: operation for operation in self._operations for w in operation.writes
        }
        self._known = dict(recording.operations)
        saves = [save for node in selection.nodes for save in node.saves]
        drawn = {save.memory for save in saves}
        since = min((node.call.time for node in selection.nodes if node.call), default=0)
        main = [write for incident in incidents for write in incident.writes]
        hits = [hit.write for save in saves for hit in save.hits]
        told = [operation for operation in self._operations if not is_housekeeping(operation)]
        own = [write for operation in told for write in operation.writes]
        until = _end_of_turn([w for w in self._operation_of if w.call.time >= since], selection)
        self.end_of_turn = until
        chosen = [*_single_runs(told), *(w for w in own if since <= w.call.time < until)]
        # A lane that lacked a library's write would show a version that the tensor has left.
        lanes = drawn | {write.memory for write in chosen}
        recent = [w for w in self._operation_of if w.call.time >= since and w.memory in lanes]
        recent.sort(key=lambda write: write.call.time)
        # Of the turns after the one that is drawn, only what gave each lane its last version.
        last = set({write.memory: write.call.step or write.call for write in recent}.values())
        recent = [w for w in recent if w.call.time < until or (w.call.step or w.call) in last]
        recent.sort(key=lambda write: (write.memory not in drawn, -write.call.time))
        wanted = list(dict.fromkeys([*main, *hits, *recent, *chosen]))
        self.writes = sorted(wanted[: MOST_WRITES + len(main)], key=lambda write: write.call.time)
        for write in self.writes:
            self._find_operation(write)
        self._save_versions = {save.memory: save.version for save in saves}
        self._counted: dict[Memory, list[Write]] = defaultdict(list)
        for write in sorted(self._operation_of, key=lambda write: (write.call.time, write.before)):
            if not write.own_counter:
                self._counted[write.memory].append(write)

    def versions(self, write: Write) -> tuple[int, int]:
        """Those of its lane before and after it. The counter of `.data` is not the lane's."""
        if not write.own_counter:
            return write.before, write.after
        counted = self._counted[write.memory]
        if earlier := bisect(counted, write.call.time, key=lambda other: other.call.time):
            version = counted[earlier - 1].after
        else:
            version = counted[0].before if counted else self._save_versions.get(write.memory, 0)
        return version, version

    def _find_operation(self, write: Write) -> None:
        """A write from an earlier cell, or from long ago in a loop, is in no recent list."""
        if write not in self._operation_of:
            key = operation_key(write, Verdict.SAVED)
            if key not in self._known:
                self._known[key] = Operation(write.call.step or write.call, Verdict.SAVED)
                self._known[key].writes.append(write)
                self._operations.append(self._known[key])
            self._operation_of[write] = self._known[key]

    def _met_by_errors(self) -> Iterator[tuple[Operation, Incident]]:
        """An error lists only some of the writes to its tensor. The others are not harmless."""
        met = [one for one in self._operations if one.verdict is Verdict.SAVED]
        for error in dict.fromkeys(self.guilty.values()):
            save, backward = error.save, error.backward
            if error.kind is IncidentKind.VERSION and save and save.call and backward:
                between = range(save.call.time, backward.run.call.time)
                for one in met:
                    if any(w.memory is save.memory and w.call.time in between for w in one.writes):
                        yield one, error

    def to_json(self, tables: Tables) -> tuple[list[fmt.Operation], dict[Write, int]]:
        """The operations, and the index of each kept write's own."""
        blamed = {self._operation_of.get(w): incident for w, incident in self.guilty.items()}
        blamed = {**dict(self._met_by_errors()), **blamed}
        described: list[fmt.Operation] = []
        rows: dict[object, int] = {}
        indexes: dict[Operation, int] = {}
        for operation in self._operations:
            row = _describe(operation, blamed.get(operation), tables)
            key = (row["label"], row.get("site"), row["verdict"])
            indexes[operation] = rows.setdefault(key, len(described))
            if indexes[operation] == len(described):
                described.append(row)
            else:  # one call of the user's made several kinds of write
                known = described[indexes[operation]]
                counts = known["count"], row["count"]
                known["count"] = sum(counts) if row.get("inner") else max(counts)
        operation_of = {write: indexes[self._operation_of[write]] for write in self.writes}
        replayed = set(operation_of.values())
        for operation, index in indexes.items():
            if index not in replayed and not is_housekeeping(operation):
                described[index]["tensors"] = _last_written(operation, tables)
        return described, operation_of


def _last_written(operation: Operation, tables: Tables) -> list[str]:
    writes = (
        write for write in operation.writes if (write.call.step or write.call) is operation.call
    )
    return list(dict.fromkeys(tables.namer.tensor(w.memory, write=w).plain for w in writes))


def _describe(operation: Operation, incident: Incident | None, tables: Tables) -> fmt.Operation:
    write = operation.writes[-1]
    harmful = incident is not None and not incident.is_note
    if incident and harmful and incident.node and not incident.refused:
        verdict = say("verdict.harmful", node=code(names.node_name(incident.node)))
    elif incident and incident.excuse:
        verdict = say("verdict.excused")
    else:
        verdict = say("verdict.refused" if harmful else f"verdict.{operation.verdict.value}")
    return {
        "label": tables.namer.write_label(write),
        "op": names.translated(write.op),
        **tables.location(write.call if is_located(write) else None),
        "count": operation.count,
        **present(inner=write.known_by is KnownBy.CALL and not _is_by_user(write)),
        **present(unseen=write.known_by is not KnownBy.CALL),
        "harmless": not harmful,
        "verdict": verdict,
    }
