"""Putting off the graph's records in a steady loop, where most steps never need them.

Until something writes, no saved tensor can go stale, so it is enough to note each call and keep a
weak reference to its result. Anything else that happens first catches up from those results.
"""

import threading
import weakref
from collections.abc import Callable

from torch import Tensor

from gradwatch.record import contents, internals, memories, stacks
from gradwatch.record.graph import Graph, Span, Spans, record_of
from gradwatch.record.internals import RealNode

WARM_UP_PASSES = 2
WARM_UP_NODES = 200
"""So a short loop on a toy model is recorded in full."""
RECORD_EVERY = 64
"""One pass in so many is recorded in full all the same, so that the report's picture is recent."""
MOST_PENDING = 1000


class Coasting:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._streak = 0
        self._streak_nodes = 0
        self._last_pass = 0
        self._used: set[int] = set()
        """The memory of the pending calls' arguments and results: all that they can have saved."""
        self._site: object = None
        self._spans = Spans()
        self.thread: int | None = None
        """The thread that is coasting."""
        self.pending: list[tuple[Span, weakref.ref[Tensor]]] = []
        self.skipped_last = False
        """The last pass had no record, so the step after it needs only counting."""
        self.unrecorded_pass: Callable[[], None] | None = None
        """Starts recording the pass that is under way without a record."""

    def count_pass(self, site: object, steady: bool, nodes: int, spans: Spans) -> None:
        """Coast once the same line has run enough passes in a row that left nothing saved."""
        steady = steady and not self._has_new_saves()
        self._last_pass = next(stacks.clock)
        self._streak = self._streak + 1 if steady and site == self._site else int(steady)
        self._streak_nodes = nodes + (self._streak_nodes if self._streak > 1 else 0)
        self._site, self._spans = site, spans
        is_warm = self._streak >= WARM_UP_PASSES and self._streak_nodes >= WARM_UP_NODES
        self.thread = threading.get_ident() if is_warm else None

    def _has_new_saves(self) -> bool:
        """Older ones are common: a notebook keeps the graphs of earlier cells alive."""
        live = self._graph.ledger.live
        newest = next(reversed(live), None) if live else None
        return bool(newest and newest.call and newest.call.time > self._last_pass)

    def defer(self, span: Span, result: Tensor, arguments: list[Tensor]) -> bool:
        if self.thread != threading.get_ident() or len(self.pending) >= MOST_PENDING:
            return False
        if not contents.all_private(arguments):
            return False
        self.pending.append((span, weakref.ref(result)))
        self._used.update(span[2].results, internals.addresses(arguments))
        return True

    def is_harmless(self, targets: list[Tensor]) -> bool:
        """Whether a write to these can reach nothing saved, like a norm layer's to its counters."""
        if self.thread is None or not targets or any(target.requires_grad for target in targets):
            return False
        addresses = internals.addresses(targets)
        held = filter(None, map(memories.known.get, addresses))
        is_free = all(addresses) and not any(memory.saves for memory in held)
        return is_free and self._used.isdisjoint(addresses)

    def skip_pass(self, site: object, outputs: tuple[object, ...]) -> bool:
        """Whether a pass that frees its graph needs no record: it must free all that is pending."""
        if site != self._site or self.thread != threading.get_ident() or not self.pending:
            return False
        if self._has_new_saves() or self._streak % RECORD_EVERY == 0:
            return False
        (root, *others) = outputs
        if others or not isinstance(root, Tensor) or root.grad_fn is None:
            return False
        results = (reference() for _, reference in self.pending)
        alive = [result.grad_fn for result in results if result is not None and result is not root]
        if not (alive or self._graph.ledger.live):
            return True
        nodes = _under(root.grad_fn)
        records = filter(None, map(record_of, nodes)) if self._graph.ledger.live else ()
        return nodes.issuperset(alive) and not any(record.saves for record in records)

    def pass_skipped(self) -> None:
        self.unrecorded_pass = None
        self.skipped_last = True
        self._streak += 1
        self._spans.extend([span for span, _ in self.pending])
        self.pending = []
        self._used.clear()

    def record_pending(self) -> None:
        self.skipped_last = False
        pending, self.pending = self.pending, []
        self._used.clear()
        spans = [span for span, _ in pending]
        results = []
        for (_, _, call), reference in pending:
            if (result := reference()) is not None:
                results.append(result)
                if call.results[0] not in call.arguments:
                    memories.of(result).origin = call
        self._graph.record_deferred(results, spans, self._spans)

    def catch_up(self) -> None:
        """The loop is not so steady after all."""
        if self.pending:
            self.thread, self._streak = None, 0
            self.record_pending()
        start, self.unrecorded_pass = self.unrecorded_pass, None
        if start:
            start()

    def stop(self) -> None:
        self.catch_up()
        self.thread, self._streak, self.skipped_last = None, 0, False
        self._last_pass = next(stacks.clock)


def _under(root: RealNode) -> set[RealNode]:
    found, pending = {root}, [root]
    for node in pending:
        for source, _ in node.next_functions:
            if source is not None and source not in found:
                found.add(source)
                pending.append(source)
    return found
