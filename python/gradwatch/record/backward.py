"""Recording one run of the engine."""

import sys
import threading
from functools import cached_property
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from gradwatch.record import failure, internals, memories, stacks
from gradwatch.record.graph import node_of, real_nodes, record_of
from gradwatch.record.internals import RealNode
from gradwatch.record.silent import SilentReads
from gradwatch.record.state import State
from gradwatch.trace import graphs
from gradwatch.trace.model import Backward, Call, Keeping, Memory, Node, Pass, Save, Verdict


def _edge_node(end: Any) -> RealNode:
    return node_of(end) if isinstance(end, Tensor) else end.node


def _weights_of(optimizer: Optimizer) -> list[Memory]:
    return [memories.of(weight) for group in optimizer.param_groups for weight in group["params"]]


class Run:
    """A pass under way. It holds real nodes, which the running engine keeps alive anyway."""

    def __init__(self, state: State, call: Call, arguments: dict[str, Any]) -> None:
        self.state = state
        self.call = call
        self.thread = threading.get_ident()
        self.alarmed = False
        self.outer = state.current_run()
        self._accumulates = arguments.get("accumulate_grad", True)
        self._roots = [real for real in map(_edge_node, arguments["outputs"]) if real is not None]
        for real in self._roots:
            state.graph.record(real, None, state.thread.spans)
        roots = list(filter(None, map(record_of, self._roots)))
        inputs = arguments.get("inputs") or ()
        run = Pass(call, bool(arguments["keep_graph"]), arguments["create_graph"])
        nodes = graphs.reachable(roots)
        if inputs:
            nodes = self._needed_for(inputs, nodes)
        self.backward = Backward(
            run, roots, nodes, list(state.graph.recent_passes), state.last_step
        )
        self.silent = SilentReads(self)
        self._span = (internals.next_sequence_number(), sys.maxsize, call)

    def _needed_for(self, inputs: tuple[Any, ...], nodes: list[Node]) -> list[Node]:
        leaves = {internals.identity(end) for end in inputs if isinstance(end, Tensor)}
        targets = {node for node in nodes if node.identity in leaves}
        targets.update(filter(None, (record_of(_edge_node(end)) for end in inputs)))
        needed = graphs.leading_to(nodes, targets) | (targets if self._accumulates else set())
        return [node for node in nodes if node in needed]

    @cached_property
    def real(self) -> dict[Node, RealNode]:
        return real_nodes(self._roots)

    @cached_property
    def executing(self) -> set[Node]:
        return set(self.backward.executing)

    def begin(self) -> None:
        state = self.state
        state.explained = None
        state.lines.settle()
        state.poller.before_pass(self.call, self.backward.executing)
        state.ledger.fresh_hits.clear()
        if state.ledger.touched:
            saves = (save for node in self.backward.executing for save in node.saves)
            self.silent.suspect([save for save in saves if save.hits])
        state.runs.append(self)
        if self.backward.run.create_graph:
            state.thread.spans.append(self._span)
        if not self.outer:
            state.graph.recent_passes.append(self.backward.run)
            for recording in state.recordings:
                recording.add_backward(self.backward)

    def _gradients(self) -> list[Tensor]:
        leaves = (real.variable for node, real in self.real.items() if node.leaf)
        return [leaf.grad for leaf in leaves if leaf.grad is not None] if self._accumulates else []

    def accumulates_into(self, memory: Memory) -> bool:
        return any(internals.address(grad) == memory.address for grad in self._gradients())

    def release_finished(self, saves: list[Save]) -> None:
        """Let go of those saves whose nodes this pass has already run and freed."""
        for save in saves:
            node = self.state.ledger.live.get(save)
            in_pass = node in self.executing and save.keeping is Keeping.CHECKED
            if node and in_pass and failure.is_freed(self.real[node]):
                self.state.ledger.release(node.saves, Verdict.BACKWARD_DONE)

    def succeed(self, results: Any) -> None:
        self._mark_run(self.backward.executing)
        if self.state.ledger.live:  # a node may have saved a .grad that this pass added to
            held = map(memories.known.get, internals.addresses(self._gradients()))
            saves = [save for memory in held for save in self.state.ledger.saves_on(memory)]
            self.state.poller.check_counters(saves, self.call)
        if self.backward.run.create_graph:
            hooked = internals.active_saved_hooks(False) is not None
            for grad in (*(results or ()), *self._gradients()):
                if grad is not None and grad.grad_fn is not None:
                    # Sequence numbers are per thread, and a GPU's nodes are built on another.
                    span = (0, sys.maxsize, self.call)
                    self.state.graph.record(grad.grad_fn, span, self.state.thread.spans, hooked)

    def fail(self, error: BaseException) -> None:
        self.state.poller.counters(stacks.capture(self.call.op))
        self.backward.error = type(error).__name__
        for optimizer in self.state.zeroed.values():
            self.backward.trained.update(_weights_of(optimizer))
        for optimizer, step in self.state.counted_steps.items():
            self.backward.counted_steps.update(dict.fromkeys(_weights_of(optimizer), step))
        if self.state.explained != str(error):
            for incident in failure.explain_backward(self, error):
                self.state.report(incident)
                self.state.explained = str(error)
        if self.outer:
            self.outer.backward.failed_at = record_of(internals.running_node())
        order = graphs.engine_order(self.backward.executing)
        if self.backward.failed_at in self.executing:
            self._mark_run(order[: order.index(self.backward.failed_at)])
        else:
            self.release_finished([save for node in order for save in node.saves])

    def _mark_run(self, nodes: list[Node]) -> None:
        run, release = self.backward.run, self.state.ledger.release
        for node in nodes:
            if not node.leaf:
                node.last_pass = run
            if node.saves and not run.retain_graph:
                release(node.saves, Verdict.BACKWARD_DONE)

    def close(self) -> None:
        state = self.state
        if self in state.runs:
            state.runs.remove(self)
        self.silent.close()
        spans = state.thread.spans
        if self.backward.run.create_graph and self._span in spans:
            spans[spans.index(self._span)] = (
                self._span[0],
                internals.next_sequence_number(),
                self.call,
            )
        if self.outer:
            self.outer.alarmed |= self.alarmed
        # The user's graph must not wait for the cycle collector.
        self._roots = []
        vars(self).pop("real", None)
        del self.silent
