"""The version history: the in-place operations, and the writes that a report keeps of them."""

from gradwatch.diagnose import names
from gradwatch.diagnose.selection import Selection
from gradwatch.trace.format import Json
from gradwatch.diagnose.tables import Tables
from gradwatch.diagnose.wording import code, say
from gradwatch.trace.model import Incident, Sight, Trouble, Verdict, Write
from gradwatch.trace.recording import Operation, Recording, operation_key

MOST_WRITES = 400


class History:
    def __init__(self, recording: Recording, incidents: list[Incident], selection: Selection) -> None:
        self.guilty: dict[Write, Incident] = {}
        for incident in reversed([one for first in incidents for one in (first, *first.also)]):
            self.guilty.update(dict.fromkeys(incident.writes, incident))
        self._operations = list(recording.operations.values())
        self._operation_of = {w: operation for operation in self._operations for w in operation.writes}
        self._known = dict(recording.operations)
        saves = [save for node in selection.nodes for save in node.saves]
        drawn = {save.memory for save in saves}
        since = min((node.call.time for node in selection.nodes if node.call), default=0)
        main = [write for incident in incidents for write in incident.writes]
        hits = [hit.write for save in saves for hit in save.hits]
        recent = [write for write in self._operation_of if write.call.time >= since]
        recent.sort(key=lambda write: (write.memory not in drawn, -write.call.time))
        latest = [operation.writes[-1] for operation in self._operations]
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

    def to_json(self, tables: Tables) -> tuple[list[Json], dict[Write, int]]:
        """The operations, and the index of each kept write's own."""
        blamed = {self._operation_of.get(w): incident for w, incident in self.guilty.items()}
        indexes = {operation: index for index, operation in enumerate(self._operations)}
        described = [_describe(op, blamed.get(op), tables) for op in self._operations]
        return described, {write: indexes[self._operation_of[write]] for write in self.writes}


def _describe(operation: Operation, incident: Incident | None, tables: Tables) -> Json:
    write = operation.writes[-1]
    harmful = incident is not None and incident.trouble is not Trouble.LATENT
    if incident and harmful and incident.node:
        verdict = say("verdict.harmful", node=code(names.node_name(incident.node)))
    else:
        verdict = say("verdict.refused" if harmful else f"verdict.{operation.verdict.value}")
    located = write.sight not in (Sight.WINDOW, Sight.UNWATCHED)
    return {
        "label": tables.namer.write_label(write.call, write.op),
        "op": write.op,
        **(tables.location(write.call) if located else {}),
        "count": operation.count,
        "harmless": not harmful,
        "verdict": verdict,
    }
