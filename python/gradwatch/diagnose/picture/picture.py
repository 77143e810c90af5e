"""The part of a report that is drawn: nodes, groups, writes, backward passes and steps."""

from typing import Any

from gradwatch.diagnose.picture.folding import Folded, Folder
from gradwatch.diagnose.picture.history import History
from gradwatch.diagnose.picture.replay import Replay, shown_saves
from gradwatch.diagnose.picture.selection import select
from gradwatch.diagnose.picture.tables import Tables, plain_shape
from gradwatch.diagnose.source import names
from gradwatch.format import types as fmt
from gradwatch.format.types import present
from gradwatch.trace import graphs
from gradwatch.trace.incident import Incident
from gradwatch.trace.model import KnownBy, Node, RecordedPass, Save, Write
from gradwatch.trace.recording import Recording


class Picture:
    def __init__(self, recording: Recording, incidents: list[Incident], tables: Tables) -> None:
        self.tables = tables
        self._incidents = incidents
        self.selection = select(recording, incidents)
        self.ids = {node: index for index, node in enumerate(self.selection.nodes)}
        self._history = History(recording, incidents, self.selection)
        self.replay = Replay(self.selection, self._history, tables)
        self._results = {n.call: n for n in reversed(self.selection.nodes) if n.is_result}
        for node in reversed(self.selection.nodes):
            if made := node.leaf or (node.call if node.is_result else None):
                tables.makers[made] = node
        for incident in incidents:  # the stale tensors come first, and under their story's names
            for one in (incident, *incident.also):
                if one.save and (one is incident or one.node in self.ids):
                    tables.tensor(one.save.memory, one.save, next(iter(one.writes), None))

    def writer(self, write: Write | None, backward: RecordedPass | None) -> Node | None:
        """The node that a write added, if it is on the graph that is drawn for this pass."""
        node = self._results.get(write.call) if write and write.known_by is KnownBy.CALL else None
        on_graph = node and (backward is None or node in graphs.reachable(backward.roots))
        return node if on_graph else None

    def backward_id(self, backward: RecordedPass | None) -> int | None:
        return self.selection.backwards.index(backward) if backward else None

    def to_json(self) -> fmt.Recorded:
        selection, tables = self.selection, self.tables
        folded = Folder(tables.namer, self._focus(), self._shown()).fold(selection.whole, self.ids)
        operations, operation_of = self._history.to_json(tables)
        return {
            "nodes": [self._node(node, folded) for node in selection.nodes],
            "groups": folded.groups,
            "writes": [self._write(write, index) for write, index in operation_of.items()],
            "operations": operations,
            "backwards": [self._backward(backward) for backward in selection.backwards],
            "steps": self.replay.to_json(self.ids, self._incidents),
            **present(
                replay_notice=self.replay.notice(),
                opening_backward=self.backward_id(selection.opening),
                left_out=selection.left_out or None,
            ),
        }

    def _focus(self) -> set[Node]:
        main = next((one for one in self._incidents if not one.is_note), None)
        if main is None:
            return set()
        writer = self.writer(next(iter(main.writes), None), main.backward)
        return {node for node in (main.node, writer) if node and node in self.ids}

    def _shown(self) -> set[Node]:
        opening = self.selection.opening
        return set(graphs.reachable(opening.roots) if opening else self.selection.whole)

    def _node(self, node: Node, folded: Folded) -> fmt.GraphNode:
        sources = dict.fromkeys(node.inputs)
        inputs = [self.ids[source] for source in sources if source in self.ids]
        shape: dict[Any, Any] = {} if node.shape is None else {"shape": plain_shape(node.shape)}
        return {
            "name": names.node_name(node),
            "op": names.forward_name(node),
            "step": self.replay.made[node],
            **self.tables.location(node.call),
            **shape,
            **present(
                inputs=inputs,
                cut_inputs=len(sources) - len(inputs) or None,
                label=self.tables.namer.label(node),
                leaf=node.leaf is not None,
                group=folded.homes.get(node),
                module=folded.modules.get(node),
                dtype=names.dtype_name(node.dtype),
                saved=[self._saved(node, save) for save in shown_saves(node)],
                saves_unseen=node.saves_unseen,
            ),
        }

    def _saved(self, node: Node, save: Save) -> fmt.Saved:
        spoiling = (hit.write for hit in save.hits if hit.bumped or hit.changed is not False)
        stale_at = self.replay.written.get(next(spoiling, None))  # type: ignore[arg-type]
        found = save.found_values if save.found_values != save.values else None
        tensor, shape = self.tables.tensor(save.memory, save), plain_shape(save.region.shape)
        is_view = shape != self.tables.tensors[tensor]["shape"]
        own_shape: dict[Any, Any] = {"shape": shape} if is_view else {}
        return {
            "slot": save.slot,
            "tensor": tensor,
            "version": save.version,
            **own_shape,
            **present(
                stale_at=stale_at,
                read_at=self.replay.visited.get(node),
                values=save.values,
                found_values=found,
                changes=self.replay.changes(save),
            ),
        }

    def _write(self, write: Write, operation: int) -> fmt.Write:
        node = self.writer(write, None)
        tensor = self.tables.tensor(write.memory, write=write)
        before, after = self._history.versions(write)
        lane = self.tables.tensors[tensor]
        lane["version"] = max(lane["version"], after)
        return {
            "tensor": tensor,
            "operation": operation,
            "step": self.replay.written[write],
            "before": before,
            "after": after,
            **present(node=self.ids[node] if node else None),
        }

    def _backward(self, backward: RecordedPass) -> fmt.Backward:
        kept = [node for node in graphs.reachable(backward.roots) if node in self.ids]
        used = {source for node in kept for source in node.inputs}
        # Where nodes were cut out, what lay below them needs roots of its own.
        roots = [node for node in kept if node in backward.roots or node not in used]
        call, failed = backward.run.call, backward.failed_at
        return {
            "label": self.tables.namer.expression(call) or names.translated(call.op),
            **self.tables.location(call),
            "count": backward.count,
            **present(
                number=backward.count - backward.skipped_since if backward.skipped_since else None
            ),
            "roots": [self.ids[node] for node in roots],
            **present(failed_at=self.ids.get(failed) if failed else None),
        }
