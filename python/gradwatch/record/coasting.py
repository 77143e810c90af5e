"""Putting off the graph's records in a steady loop, where most steps never need them.

Until something writes, no saved tensor can go stale, so it is enough to note each call and keep a
weak reference to its result. Anything else that happens first catches up from those results.
"""

import threading
import weakref
from collections.abc import Callable

from torch import Tensor

from gradwatch.record import contents, memories
from gradwatch.record.graph import Graph, Span, Spans
from gradwatch.record.internals import RealNode

WARM_UP_PASSES = 20
RECORD_EVERY = 64
"""One pass in so many is recorded in full all the same, so that the report's picture is recent."""
MOST_PENDING = 5000


class Coasting:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._streak = 0
        self._site: object = None
        self._spans = Spans()
        self.thread: int | None = None
        """The thread that is coasting."""
        self.pending: list[tuple[Span, weakref.ref[Tensor]]] = []
        self.skipped_last = False
        """The last pass had no record, so the step after it needs only counting."""
        self.unrecorded_pass: Callable[[], None] | None = None
        """Starts recording the pass that is under way without a record."""

    def count_pass(self, site: object, steady: bool, spans: Spans) -> None:
        """Coast once the same line has run enough passes in a row that left nothing saved."""
        self._streak = self._streak + 1 if steady and site == self._site else 0
        self._site, self._spans = site, spans
        self.thread = threading.get_ident() if self._streak >= WARM_UP_PASSES else None

    def defer(self, span: Span, result: Tensor, arguments: list[Tensor]) -> bool:
        if self.thread != threading.get_ident() or len(self.pending) >= MOST_PENDING:
            return False
        if not contents.all_private(arguments):
            return False
        self.pending.append((span, weakref.ref(result)))
        return True

    def skip_pass(self, site: object, outputs: tuple[object, ...]) -> bool:
        """Whether a pass that frees its graph needs no record: it must free all that is pending."""
        if site != self._site or self.thread != threading.get_ident() or not self.pending:
            return False
        if self._graph.ledger.live or self._streak % RECORD_EVERY == 0:
            return False
        (root, *others) = outputs
        if others or not isinstance(root, Tensor):
            return False
        results = (reference() for _, reference in self.pending)
        alive = [result.grad_fn for result in results if result is not None and result is not root]
        return not alive or _under(root.grad_fn).issuperset(alive)

    def pass_skipped(self) -> None:
        self.unrecorded_pass = None
        self.skipped_last = True
        self._streak += 1
        self._spans.extend([span for span, _ in self.pending])
        self.pending = []

    def record_pending(self) -> None:
        self.skipped_last = False
        pending, self.pending = self.pending, []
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


def _under(root: RealNode) -> set[RealNode]:
    found, pending = {root}, [root]
    for node in pending:
        for source, _ in node.next_functions:
            if source is not None and source not in found:
                found.add(source)
                pending.append(source)
    return found
