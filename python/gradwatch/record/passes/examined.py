"""A backward pass whose graph has been recorded."""

from functools import cached_property
from itertools import chain
from operator import attrgetter
from typing import Any

from torch import Tensor

from gradwatch.record import watches
from gradwatch.record.saves import graph, live, rereads
from gradwatch.record.saves.live import LiveSave
from gradwatch.record.torch import nodes, tensors
from gradwatch.record.torch.nodes import RealNode
from gradwatch.trace import graphs
from gradwatch.trace.model import KeptAs, Node, Pass, RecordedPass

_saves = attrgetter("saves")


class ExaminedPass:
    """The saves of the nodes that are new to it are not live until `unfollowed` makes them so."""

    def __init__(
        self, run: Pass, roots: list[RealNode], arguments: dict[str, Any], earlier: list[Pass]
    ) -> None:
        self._roots, self.unfollowed = roots, graph.Unfollowed()
        records = graph.record(roots, self.unfollowed)
        executing = graphs.reachable(records)
        targets: set[Node] = set()
        if inputs := arguments.get("inputs"):
            targets = self._nodes_of(inputs, executing)
            needed = graphs.leading_to(executing, targets)
            needed |= targets if arguments.get("accumulate_grad", True) else set()
            executing = [node for node in executing if node in needed]
        self.backward = RecordedPass(run, records, executing, earlier, inputs=list(targets))
        self.executing = set(executing)
        given = tensors.among(arguments["grads"])
        self.varies_its_gradient = run.create_graph and any(one.requires_grad for one in given)
        """A later pass is to differentiate by the gradient that this one starts from."""
        if live.reread:
            rereads.share_out({node: self.real[node] for node in executing})

    @cached_property
    def real(self) -> dict[Node, RealNode]:
        return graph.real_nodes(self._roots)

    @staticmethod
    def node_of(end: Any) -> RealNode:
        """The node of a tensor or a gradient edge."""
        return nodes.of(end) if isinstance(end, Tensor) else end.node

    def _nodes_of(self, inputs: tuple[Any, ...], whole: list[Node]) -> set[Node]:
        leaves = {tensors.identity(end) for end in inputs if isinstance(end, Tensor)}
        targets = {node for node in whole if node.identity in leaves}
        targets.update(filter(None, (graph.record_of(self.node_of(end)) for end in inputs)))
        return targets

    def live_saves(self) -> list[LiveSave]:
        return live.among(chain.from_iterable(map(_saves, self.backward.executing)))

    def drop_freed_unwatched(self) -> None:
        """Call it before the pass starts to free nodes itself."""
        since = watches.unbroken_since
        for node in self.backward.executing:
            if (node.call and node.call.time > since) or node.leaf:
                continue
            if self.can_unpack(node) and nodes.is_freed(self.real[node]):
                node.freed_unwatched = not (node.last_pass and not node.last_pass.retain_graph)
                self._release(node)

    @staticmethod
    def can_unpack(node: Node) -> bool:
        """Without running a hook of the user's."""
        return nodes.PEEKS_AT_SAVED or (node.call is not None and not node.hooked)

    def release_finished(self, saves: list[LiveSave]) -> None:
        """Let go of those saves whose nodes this pass has already run and freed."""
        for one in saves:
            in_pass = one.node in self.executing and one.save.kept_as is KeptAs.CHECKED
            if one.node and in_pass and one.is_live and nodes.is_freed(self.real[one.node]):
                self._release(one.node)

    def mark_run(self, ran: list[Node]) -> None:
        run = self.backward.run
        for node in ran:
            if not node.leaf:
                node.last_pass = run
        if run.frees_all:
            self.unfollowed.clear()
        if not run.retain_graph:
            for one in live.among(chain.from_iterable(map(_saves, ran))):
                one.release()

    @staticmethod
    def _release(node: Node) -> None:
        for one in live.of(node):
            one.release()
