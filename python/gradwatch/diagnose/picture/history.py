"""The version history: the in-place operations, and the writes that a report keeps of them."""

from gradwatch.diagnose.picture.selection import Selection
from gradwatch.diagnose.picture.tables import Tables
from gradwatch.diagnose.source import names, syntax
from gradwatch.format import types as fmt
from gradwatch.trace.model import STEP_OP, Incident, Sight, Trouble, Verdict, Write
from gradwatch.trace.recording import Operation, Recording, operation_key
from gradwatch.wording import code, say

MOST_WRITES = 400


def is_housekeeping(operation: Operation) -> bool:
    """A library's write to a tensor that nothing ever saved, such as a layer's initialisation."""
    call = operation.writes[-1].call
    by_user = syntax.is_direct(call) or call.step or call.op == STEP_OP
    by_module = call.scope is not None and call.scope.module.inplace
    return operation.verdict is Verdict.UNSAVED and not (by_user or by_module)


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
        recent = [w for operation in told for w in operation.writes if w.call.time >= since]
        recent.sort(key=lambda write: (write.memory not in drawn, -write.call.time))
        latest = [operation.writes[-1] for operation in told]
        wanted = list(dict.fromkeys([*main, *latest, *hits, *recent]))
        self.writes = sorted(wanted[: MOST_WRITES + len(main)], key=lambda write: write.call.time)
        for write in self.writes:
            self._find_operation(write)

    def _find_operation(self, write: Write) -> None:
        """A write from an earlier cell, or from long ago in a loop, is in no recent list."""
        if write not in self._operation_of:
            key = operation_key(write, Verdict.SAVED)
            if key not in self._known:
                self._known[key] = Operation(write.call.step or write.call, Verdict.SAVED)
                self._known[key].writes.append(write)
                self._operations.append(self._known[key])
            self._operation_of[write] = self._known[key]

    def to_json(self, tables: Tables) -> tuple[list[fmt.Operation], dict[Write, int]]:
        """The operations, and the index of each kept write's own."""
        blamed = {self._operation_of.get(w): incident for w, incident in self.guilty.items()}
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
                known["count"] = max(known["count"], row["count"])
        return described, {write: indexes[self._operation_of[write]] for write in self.writes}


def _describe(operation: Operation, incident: Incident | None, tables: Tables) -> fmt.Operation:
    write = operation.writes[-1]
    harmful = incident is not None and incident.trouble is not Trouble.LATENT
    if incident and harmful and incident.node and not incident.refused:
        verdict = say("verdict.harmful", node=code(names.node_name(incident.node)))
    else:
        verdict = say("verdict.refused" if harmful else f"verdict.{operation.verdict.value}")
    located = write.sight not in (Sight.WINDOW, Sight.UNWATCHED)
    return {
        "label": tables.namer.write_label(write),
        "op": write.op,
        **tables.location(write.call if located else None),
        "count": operation.count,
        "harmless": not harmful,
        "verdict": verdict,
    }
