"""The recomputations of each running backward pass, and the alarms that they lead to."""

from gradwatch.record.passes.running import RunningPass
from gradwatch.record.recomputed import mismatch
from gradwatch.record.recomputed.recomputation import Recomputation
from gradwatch.record.saves import alarms, graph
from gradwatch.record.torch import checkpointing, nodes
from gradwatch.trace.differences import Difference
from gradwatch.trace.incident import Incident
from gradwatch.trace.model import IncidentKind


class Repeats:
    of_function: Recomputation | None = None
    """That of the custom node that last built a graph."""

    def __init__(self, run: RunningPass) -> None:
        self._run = run
        self.begun: list[Recomputation] = []
        self._silent: dict[Recomputation, Incident] = {}
        """They wait for the end of the pass, since PyTorch may yet refuse the recomputation."""

    def note(self, repeat: Recomputation) -> None:
        if repeat.harmful and repeat not in self._silent:
            self._silent[repeat] = self._incident(IncidentKind.SILENT, repeat, repeat.harmful)

    def end(self, error: BaseException | None) -> None:
        if error and self.begun:
            latest = max(self.begun, key=lambda repeat: repeat.ended)
            if self._explain(latest, error):
                self._silent.pop(latest, None)
        for incident in self._silent.values():
            # After `.data =` it is another tensor to look at, but the write is the better story.
            other = incident.difference and incident.difference.operand_again
            if not (other and self._run.examine().has_reported(other.memory.address)):
                self._run.alarmed |= alarms.report(incident)

    def _explain(self, repeat: Recomputation, error: BaseException) -> bool:
        """A checkpoint refused its recomputation, or its function failed the second time."""
        thread, message = self._run.thread, str(error)
        is_own = isinstance(error, checkpointing.CheckpointError) or repeat.raised == message
        if not (is_own and repeat.first.is_checkpoint) or nodes.read_error(error):
            return False
        if thread.has_explained(error, self._run.call):
            return True
        if found := mismatch.explain(repeat, error):
            incident = self._incident(IncidentKind.RECOMPUTED, repeat, found)
            incident.message = message
            thread.note_explained(error)
            alarms.report(incident)
        return bool(found)

    def _incident(self, kind: IncidentKind, repeat: Recomputation, found: Difference) -> Incident:
        backward, first = self._run.examine().examined.backward, repeat.first
        found.start, found.is_checkpoint = first.start, first.is_checkpoint
        # Its own node, or else the first that the function made.
        nodes_of = {node.call: node for node in reversed(backward.executing) if node.call}
        calls = (found.first, first.start, *(one.call for one in first.invocations))
        node = next((nodes_of[call] for call in calls if call in nodes_of), None)
        node = node or graph.record_of(nodes.running_node())
        return Incident(kind, node, backward=backward, difference=found)


by_pass: dict[RunningPass, Repeats] = {}


def of(run: RunningPass) -> Repeats:
    return by_pass.get(run) or by_pass.setdefault(run, Repeats(run))


def end_pass(run: RunningPass, error: BaseException | None) -> None:
    if found := by_pass.pop(run, None):
        found.end(error)
