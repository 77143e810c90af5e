"""Recording autograd nodes, each once, in the node's own metadata."""

from collections import Counter, deque
from collections.abc import Iterable
from itertools import count

from torch import Tensor

from gradwatch.record import internals, memories, stacks
from gradwatch.record.internals import RealNode
from gradwatch.record.ledger import Ledger
from gradwatch.trace.model import (
    UNKNOWN_OP,
    Call,
    Keeping,
    Memory,
    Node,
    Pass,
    Region,
    Save,
    Sight,
    Trouble,
    Verdict,
    Write,
)

KEY = "gradwatch"
_LIFE_KEY = "gradwatch.life"
_EDGES_KEY = "gradwatch.edges"
_serials = count()

Span = tuple[int, int, Call]
"""A call, with the range of sequence numbers that its nodes got."""


class Spans(deque[Span]):
    """One thread's recent calls whose nodes may yet turn up."""

    def __init__(self) -> None:
        super().__init__(maxlen=1024)


class _Life:
    """Dies with its node, which takes no weak reference."""

    __slots__ = ("ledger", "node")

    def __init__(self, ledger: Ledger, node: Node) -> None:
        self.ledger = ledger
        self.node = node

    def __del__(self) -> None:
        self.ledger.release(self.node.saves, Verdict.GRAPH_DROPPED)


def record_of(real: RealNode) -> Node | None:
    return None if real is None else real.metadata.get(KEY)


def node_of(tensor: Tensor) -> RealNode:
    """None for a forbidden stale view, which is for PyTorch to complain of when it is used."""
    try:
        return tensor.grad_fn
    except RuntimeError:
        return None


def newest_node(tensor: Tensor) -> RealNode:
    """The node behind a tensor or its base. A stale view's own would be rebuilt by asking."""
    return internals.base(tensor).grad_fn


def tell_results_apart(results: list[Tensor]) -> None:
    """Note which node stands for which result of a call, as for an LSTM's `h` and `c`."""
    nodes = [record_of(node_of(result)) for result in results]
    counts = Counter(nodes)
    for node, result in zip(nodes, results, strict=True):
        if node and node.call and len(node.call.results) > 1 and counts[node] == 1:
            node.result_address = internals.address(result)


def real_nodes(roots: Iterable[RealNode]) -> dict[Node, RealNode]:
    """The real node for each record under the roots. Keep this only while the roots are in use."""
    found: dict[Node, RealNode] = {}
    pending = list(roots)
    while pending:
        real = pending.pop()
        node = record_of(real)
        if node and node not in found:
            found[node] = real
            pending += [source for source, _ in real.next_functions]
    return found


class Graph:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.recent_passes: deque[Pass] = deque(maxlen=32)
        self._deferred: dict[int, Span] = {}

    def record_deferred(self, results: list[Tensor], spans: list[Span], earlier: Spans) -> None:
        """Record the nodes of calls since which nothing has been written."""
        self._deferred = {number: span for span in spans for number in range(span[0], span[1])}
        try:
            root: RealNode
            for root in filter(None, map(node_of, results)):
                self.record(root, None, earlier)
                for recording in self.ledger.recordings:
                    recording.loose_nodes.append(root.metadata[KEY])
            tell_results_apart(results)
        finally:
            self._deferred = {}
            earlier.extend(spans)

    def record(
        self, root: RealNode, span: Span | None, earlier: Spans, packed: bool = False
    ) -> list[tuple[Node, RealNode]]:
        """Record the new nodes under `root`, inputs first, and return those of `span`.

        Any other new node is looked up among the `earlier` calls whose nodes were not all found.
        """
        first, end, call = span or (0, 0, None)
        made = []
        pending = [root]
        while pending:
            real = pending[-1]
            metadata = real.metadata
            if KEY in metadata:
                pending.pop()
                continue
            inputs = []
            waiting = False
            edges = real.next_functions
            for source, _ in edges:
                if source is not None:
                    known = source.metadata.get(KEY)
                    if known:
                        inputs.append(known)
                    else:
                        pending.append(source)
                        waiting = True
            if waiting:
                continue
            pending.pop()
            # Once Python has seen a chain of nodes, PyTorch frees it recursively, and a long one
            # overflows the C stack. Held from here too, it is freed by Python, which unwinds.
            metadata[_EDGES_KEY] = edges
            priority = internals.sequence_number(real)
            node = metadata[KEY] = Node(real.name(), next(_serials), priority, None, inputs)
            if type(real) is internals.AccumulateGrad:
                self._describe_leaf(node, real.variable)
            elif first <= priority < end:
                node.call, node.hooked = call, packed
                made.append((node, real))
                node.shape, node.dtype = internals.result_form(real)
                if not packed and internals.slots(real):
                    self._record_saves(node, real)
            elif deferred := self._deferred.get(priority):
                node.call, node.is_result = deferred[2], priority + 1 == deferred[1]
                node.shape, node.dtype = internals.result_form(real)
                self._record_saves(node, real)
            else:
                self._adopt(node, real, earlier)
        return made

    @staticmethod
    def _describe_leaf(node: Node, tensor: Tensor) -> None:
        node.name = "AccumulateGrad"
        node.leaf = memories.of(tensor)
        node.identity = internals.identity(tensor)
        node.shape, node.dtype = memories.shape_of(tensor), tensor.dtype
        if node.leaf.owners and len(node.leaf.owners) > 1:
            node.leaf_offset = memories.region_of(tensor).offset

    def _record_saves(self, node: Node, real: RealNode) -> None:
        saves = [
            self.ledger.save(slot, held, node.call, Keeping.CHECKED)
            for slot, held in internals.saved_objects(real)
            if isinstance(held, Tensor)
        ]
        if saves:
            self.attach(node, real, saves)

    def attach(self, node: Node, real: RealNode, saves: list[Save]) -> None:
        if not node.saves:
            real.metadata[_LIFE_KEY] = _Life(self.ledger, node)
        node.saves = [*node.saves, *saves]
        live = self.ledger.live
        for save in saves:
            if save in live:
                live[save] = node

    def _adopt(self, node: Node, real: RealNode, earlier: Spans) -> None:
        """Record a node some time after it was made. It may be stale already."""
        for first, end, call in reversed(earlier):
            if first <= node.priority < end:
                node.call, node.is_result = call, node.priority + 1 == end
                later = (run for run in self.recent_passes if run.call.time > call.time)
                node.last_pass = next((run for run in later if run.skipped), None)
                break
        node.shape, node.dtype = internals.result_form(real)
        if not internals.slots(real):
            return
        if node.call is None:
            for recording in self.ledger.recordings:
                recording.unwatched_nodes = True
        if not internals.PEEKS_AT_SAVED:  # unpacking might run a hook of the user's
            return
        self._record_saves(node, real)
        for slot, refusal in internals.refusals(real):
            if refusal.trouble is Trouble.VERSION:
                self.stale_save(node, real, slot, refusal)
            elif refusal.trouble is Trouble.FREED:
                node.freed_unwatched = True

    def stale_save(
        self,
        node: Node,
        real: RealNode,
        slot: str,
        refusal: internals.Refusal,
        graph: Iterable[Node] = (),
    ) -> Save:
        """The save that PyTorch refuses, put right where PyTorch knows better."""
        candidates = [
            save
            for save in node.saves
            if (save.slot.partition("[")[0] == slot or save.keeping is Keeping.GUESSED)
            and matches(save, refusal)
        ]
        exact = (save for save in candidates if save.version == refusal.expected)
        save = next(exact, None) or next(iter(candidates), None)
        if save is None:
            save = placeholder(slot, node.call, refusal)
            known = _overwritten_result(node, slot, graph) or _overwritten_argument(node, refusal)
            save.memory = known or save.memory
            self.attach(node, real, [save])
        save.keeping = Keeping.CHECKED
        self.ledger.correct(
            save, refusal.expected, refusal.found, _unexplained_write(save, refusal.found)
        )
        return save


def matches(save: Save, refusal: internals.Refusal) -> bool:
    if save.counter is None:
        return tuple(save.region.shape) == refusal.shape or save.seen_version == refusal.found
    return internals.version(save.counter) == refusal.found


def placeholder(slot: str, call: Call | None, refusal: internals.Refusal) -> Save:
    """A save of which only PyTorch's error tells."""
    memory = Memory(0, refusal.shape, None, None)
    region = Region(0, refusal.shape, (), None)
    return Save(slot, call, memory, region, 0, refusal.expected, refusal.found, None)


def _overwritten_result(node: Node, slot: str, graph: Iterable[Node]) -> Memory | None:
    """Torch 2.8 never shows a stale tensor. An in-place op that follows its node still does."""
    calls = (user.call for user in graph if user.inputs[:1] == [node] and slot == "result")
    for call in filter(None, calls):
        memory = memories.known.get(call.arguments[0]) if call.arguments else None
        if memory and any(write.call is call for write in memory.writes or ()):
            return memory
    return None


def _overwritten_argument(node: Node, refusal: internals.Refusal) -> Memory | None:
    """The one argument of the node's call that has since gone through just those versions."""
    if (call := node.call) is None:
        return None
    fitting = set()
    for memory in filter(None, map(memories.known.get, call.arguments)):
        later = [write for write in memory.writes or () if write.call.time >= call.time]
        is_older = memory.origin is None or memory.origin.time < call.time  # addresses get reused
        left_expected = any(write.before == refusal.expected for write in later)
        if is_older and left_expected and later[-1].after == refusal.found:
            fitting.add(memory)
    return fitting.pop() if len(fitting) == 1 else None


def _unexplained_write(save: Save, found: int) -> Write:
    call, memory = save.call, save.memory
    if call is None:
        return Write(stacks.capture(UNKNOWN_OP), UNKNOWN_OP, memory, 0, 0, Sight.UNWATCHED)
    if memory.address:
        internal = not (memory.origin or memory.owners or memory.address in call.arguments)
    else:  # it could be any tensor that has come to that version since
        writes = (write for known in list(memories.known.values()) for write in known.writes or ())
        internal = not any(write.call.time > call.time and write.after == found for write in writes)
    if internal:
        return Write(call, call.op, memory, 0, 0, Sight.INSIDE)
    return Write(stacks.capture(UNKNOWN_OP), UNKNOWN_OP, memory, 0, 0, Sight.WINDOW, call)
