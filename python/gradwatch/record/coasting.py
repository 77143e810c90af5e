"""Putting off the graph's records in a steady loop, where most steps never need them.

Until something writes to what a node may have saved, nothing can go stale, so it is enough to note
each call and keep a weak reference to its results. Anything else first catches up from those.
"""

import threading
import weakref
from collections import Counter
from collections.abc import Callable

from torch import Tensor

from gradwatch.record import contents, internals, memories, stacks
from gradwatch.record.graph import Graph, Span, Spans, node_of, record_of
from gradwatch.record.internals import RealNode
from gradwatch.trace.model import Verdict, Write
from gradwatch.trace.recording import MOST_BACKWARDS

WARM_UP_PASSES = 2
WARM_UP_NODES = 200
"""So a short loop on a toy model is recorded in full."""
RECORD_EVERY = 64
"""One pass in so many is recorded in full all the same, so that the report's picture is recent."""
MOST_PENDING = 1000


class Coasting:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._streaks: Counter[object] = Counter()
        """For each line, its passes since the loop was last unsteady."""
        self._streak_nodes = 0
        self._last_pass = 0
        self._used: dict[int, bool] = {}
        """The memory of the pending calls' arguments and results: all that they can have saved.
        True for the only result of a call, if no other call has taken it since."""
        self._writes: list[Write] = []
        """Harmless ones, which are only counted unless the step comes to be recorded."""
        self._spans = Spans()
        self.thread: int | None = None
        """The thread that is coasting."""
        self.pending: list[tuple[Span, weakref.ref[Tensor]]] = []
        """Each result, with its call."""
        self.skipped_last = False
        """The last pass had no record, so the step after it needs only counting."""
        self.unrecorded_pass: Callable[[], None] | None = None
        """Starts recording the pass that is under way without a record."""

    def count_pass(self, site: object, steady: bool, nodes: int, spans: Spans) -> None:
        """Coast once a line has run enough passes, in a row of passes that left nothing saved."""
        steady = steady and not self._has_new_saves()
        self._last_pass, self._spans = next(stacks.clock), spans
        if not steady or len(self._streaks) > MOST_BACKWARDS:
            self._start_over()
            return
        self._streaks[site] += 1
        self._streak_nodes += nodes
        is_warm = self._streaks[site] >= WARM_UP_PASSES and self._streak_nodes >= WARM_UP_NODES
        self.thread = threading.get_ident() if is_warm else None

    def _start_over(self) -> None:
        self.thread, self._streak_nodes = None, 0
        self._streaks.clear()

    def _has_new_saves(self) -> bool:
        """Older ones are common: a notebook keeps the graphs of earlier cells alive."""
        live = self._graph.ledger.live
        newest = next(reversed(live), None) if live else None
        return bool(newest and newest.call and newest.call.time > self._last_pass)

    def can_defer(self, arguments: list[Tensor]) -> bool:
        has_room = self.thread == threading.get_ident() and len(self.pending) < MOST_PENDING
        return has_room and contents.all_private(arguments)

    def defer(self, span: Span, results: list[Tensor], arguments: list[Tensor]) -> None:
        used = self._used
        taken = internals.tensor_addresses(arguments)
        for address in taken:
            used[address] = False
        for address in span[2].results:
            used[address] = address not in taken and len(results) == 1
        for result in results:
            self.pending.append((span, weakref.ref(result)))

    def is_unsaved_result(self, target: Tensor, arguments: list[Tensor]) -> bool:
        """Whether a write to it reaches nothing saved, like `relu_` after a convolution."""
        address = internals.address(target)
        if not self._used.get(address) or internals.base(target) is not target:
            return False
        if target.grad_fn is None or internals.addresses(arguments).count(address) > 1:
            return False
        saved = [held for _, held in internals.saved_objects(target.grad_fn)]
        return address not in internals.addresses(saved) and self.can_defer(arguments)

    def defer_write(self, span: Span, target: Tensor, arguments: list[Tensor], before: int) -> None:
        """Put off a call that wrote to an unsaved result."""
        call = span[2]
        write = Write(call, call.op, memories.of(target), before, internals.version(target))
        self._graph.ledger.write(write, target, arguments)
        self._writes.append(write)
        self.defer(span, [target], arguments)
        self._used[write.memory.address] = True

    def is_harmless(self, targets: list[Tensor]) -> bool:
        """Whether a write to these can reach nothing saved, like a norm layer's to its counters."""
        if self.thread is None or not targets or any(target.requires_grad for target in targets):
            return False
        addresses = internals.addresses(targets)
        held = filter(None, map(memories.known.get, addresses))
        is_free = all(addresses) and not any(memory.saves for memory in held)
        return is_free and self._used.keys().isdisjoint(addresses)

    def skip_pass(self, site: object, outputs: tuple[object, ...]) -> bool:
        """Whether a pass that frees its graph needs no record: it must free all that is pending."""
        if self.thread != threading.get_ident() or not self.pending:
            return False
        if self._has_new_saves() or self._streaks[site] % RECORD_EVERY == 0:
            return False
        (root, *others) = outputs
        if others or not isinstance(root, Tensor) or root.grad_fn is None:
            return False
        results = (reference() for _, reference in self.pending)
        alive = [node_of(result) for result in results if result is not None and result is not root]
        if not (alive or self._graph.ledger.live):
            return True
        nodes = _under(root.grad_fn)
        records = filter(None, map(record_of, nodes)) if self._graph.ledger.live else ()
        return nodes.issuperset(filter(None, alive)) and not any(record.saves for record in records)

    def pass_skipped(self, site: object) -> None:
        self.unrecorded_pass = None
        self.skipped_last = True
        self._streaks[site] += 1
        self._spans.extend([span for span, _ in self.pending])
        self.pending = []
        self._used.clear()
        writes, self._writes = self._writes, []
        for recording in self._graph.ledger.recordings if writes else ():
            for write in writes:
                if not recording.count_again(write.call):
                    recording.add_writes([write], Verdict.UNSAVED)

    def record_pending(self) -> None:
        self.skipped_last = False
        pending, self.pending = self.pending, []
        self._used.clear()
        spans = [span for span, _ in pending]
        results = []
        for (_, _, call), reference in pending:
            if (result := reference()) is not None:
                results.append(result)
                if internals.address(result) not in call.arguments:
                    memories.of(result).origin = call
        writes, self._writes = self._writes, []
        for write in writes:
            self._graph.ledger.log([write], Verdict.UNSAVED)
        self._graph.record_deferred(results, spans, self._spans)

    def catch_up(self) -> None:
        """The loop is not so steady after all."""
        if self.pending:
            self._start_over()
            self.record_pending()
        start, self.unrecorded_pass = self.unrecorded_pass, None
        if start:
            start()

    def stop(self) -> None:
        self.catch_up()
        self._start_over()
        self.skipped_last = False
        self._last_pass = next(stacks.clock)


def _under(root: RealNode) -> set[RealNode]:
    found, pending = {root}, [root]
    for node in pending:
        for source, _ in node.next_functions:
            if source is not None and source not in found:
                found.add(source)
                pending.append(source)
    return found
