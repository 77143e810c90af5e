"""Writes that put values into a tensor but add nothing to its graph.

Those are all writes to a weight, through `.data`, or with gradients off. Whatever then reads that
memory has the values, and no way back to where they came from.
"""

from torch import Tensor

from gradwatch.record.calls import log, storages
from gradwatch.record.cuts import marks, sketches
from gradwatch.record.cuts.marks import Marks
from gradwatch.record.torch import modes, tensors
from gradwatch.trace.cuts import Gap, GapKind
from gradwatch.trace.model import REBIND_OP, Call, Node

_BLENDING = frozenset(("add", "sub", "lerp", "clone", "to", "detach", ".data", ".grad"))
_SCALING = frozenset(("mul", "rmul", "div"))


def kind_of(call: Call, target: Tensor) -> GapKind | None:
    """None for a write that autograd records, or whose target had no graph to add to."""
    storage, whole = storages.of(target), tensors.base(target)
    is_trained = whole.requires_grad and whole.is_leaf
    if is_trained or tensors.is_parameter(whole) or (storage.memory and storage.memory.parameter):
        return GapKind.WEIGHT
    if call.op == REBIND_OP or storage.has_own_counter(target, call.time):
        is_of_weight = any(map(_is_data_of_a_leaf, marks.of(target)))  # of a module not yet called
        return GapKind.WEIGHT if is_of_weight else GapKind.DATA
    return GapKind.GRADIENTS_OFF if whole.requires_grad and not modes.is_grad_enabled() else None


def _is_data_of_a_leaf(gap: Gap) -> bool:
    """A frozen one has a gap of its own in between, for the same call."""
    return gap.name == ".data" and any(one.leaf or one.call is gap.call for one in gap.inputs)


def note(kind: GapKind, call: Call, target: Tensor, attached: list[Tensor], carried: Marks) -> None:
    if kind is GapKind.WEIGHT:
        if log.here.log.step:
            return
        attached = [one for one in attached if not _is_blend(sketches.of(one))]
        carried = tuple(gap for gap in carried if not _is_blend(gap))
    if attached or carried:
        storage = storages.of(target)
        gaps = sketches.onward(kind, call, attached, carried)
        storage.bypasses = marks.joined((*gaps, *storage.bypasses))  # the first gets the blame


def _is_blend(values: Node) -> bool:
    """A copy of weights, their moving average or a step by hand, all of which are meant to cut."""
    found, seen = [values], {values}
    for node in found:
        op = node.call.op.strip("_") if node.call else None
        if not (node.leaf or op in _BLENDING or (op in _SCALING and len(node.inputs) < 2)):
            return False
        found += (new := [source for source in node.inputs if source not in seen])
        seen.update(new)
    return True
