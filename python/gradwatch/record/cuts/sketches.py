"""Copies of autograd graphs, with the gaps that feed them.

The graph behind a cut is often freed on the very next line, so it is copied at the cut. Unlike the
records in saves/, a sketch follows no saved tensor, and so costs later calls nothing.
"""

from collections.abc import Iterable
from itertools import count

from torch import Tensor

from gradwatch.record.calls import storages
from gradwatch.record.calls.entries import EDGES, ENTRY, Entry, maker
from gradwatch.record.cuts import following, marks, switches
from gradwatch.record.cuts.marks import Marks
from gradwatch.record.torch import nodes, tensors
from gradwatch.record.torch.nodes import RealNode
from gradwatch.trace.cuts import FlatNode, Gap, GapKind
from gradwatch.trace.model import Call, Node

LONGEST_CHAIN = 16
"""Of gaps alone. A value that goes round a loop with no graph would lengthen it for ever."""
_SKETCH = "gradwatch.sketch"
_FED = "gradwatch.fed"

next_serial = count().__next__


def gap(kind: GapKind, call: Call, inputs: Iterable[Node], severs: bool = False) -> Gap:
    sources = [one for one in inputs if _depth(one) < LONGEST_CHAIN]
    made = Gap(call.op, next_serial(), 0, call, sources, kind=kind, severs=severs)
    made.is_result = True
    if kind is GapKind.GRADIENTS_OFF:
        made.switch = switches.in_force_at(call)
    # A whole model under `no_grad` is a longer chain, but that ends with the following.
    made.depth = max(map(_depth, sources), default=0) + (kind is not GapKind.GRADIENTS_OFF)
    return made


def sever(kind: GapKind, call: Call, attached: list[Tensor], carried: Marks = ()) -> Gap:
    following.note_gap()
    return gap(kind, call, [*carried, *map(of, attached)], severs=True)


def onward(kind: GapKind | None, call: Call, attached: list[Tensor], carried: Marks) -> Marks:
    if kind and attached:
        return (sever(kind, call, attached, carried),)
    if kind is None or (len(carried) == 1 and carried[0].kind is kind is GapKind.GRADIENTS_OFF):
        return carried
    return (gap(kind, call, carried),)


def _depth(node: Node) -> int:
    return node.depth if isinstance(node, Gap) else 0


def feed(real: RealNode, gaps: Marks) -> None:
    """Note that the node's call used values that came through these gaps."""
    real.metadata.setdefault(_FED, gaps)


def of(tensor: Tensor) -> Node:
    """The sketch for a tensor that requires grad."""
    real = storages.node_of(tensor)
    if real is not None:
        return of_node(real)
    base = tensors.base(tensor)
    return of(base) if base is not tensor and base.requires_grad else leaf(tensor)


def leaf(tensor: Tensor) -> Node:
    node = Node("AccumulateGrad", next_serial(), 0, None, list(marks.of(tensor)))
    node.leaf, node.identity = storages.memory_of(tensor), tensors.identity(tensor)
    node.leaf_offset = tensors.region(tensor).offset
    node.shape, node.dtype = tensors.shape(tensor), tensor.dtype
    return node


def of_node(root: RealNode) -> Node:
    pending: list[tuple[RealNode, Entry | None]] = [(root, None)]
    while pending:
        real, users_entry = pending[-1]
        metadata = real.metadata
        if _SKETCH not in metadata:
            entry = maker(metadata) or users_entry
            sources = metadata[EDGES] = [one for one, _ in real.next_functions if one is not None]
            if waiting := [(one, entry) for one in sources if _SKETCH not in one.metadata]:
                pending += waiting
                continue
            metadata[_SKETCH] = _describe(real, entry, [one.metadata[_SKETCH] for one in sources])
        pending.pop()
    sketch: Node = root.metadata[_SKETCH]
    return sketch


def _describe(real: RealNode, entry: Entry | None, inputs: list[Node]) -> Node:
    if type(real) is nodes.AccumulateGrad:
        return leaf(real.variable)
    number = nodes.sequence_number(real)
    call = entry.call if entry and entry.first <= number < entry.end else None
    kind = FlatNode if nodes.is_flat(real) else Node
    node = kind(real.name(), next_serial(), number, call, [*inputs, *real.metadata.get(_FED, ())])
    node.is_result, node.saves_unseen = ENTRY in real.metadata, bool(nodes.slots(real))
    node.shape, node.dtype = nodes.result_form(real)
    return node
