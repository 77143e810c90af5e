"""Writes that put values into a tensor but add nothing to its graph.

Those are all writes to a weight, through `.data`, or with gradients off. Whatever then reads that
memory has the values, and no way back to where they came from.
"""

from torch import Tensor

from gradwatch.record.calls import log, storages
from gradwatch.record.cuts import marks, sketches
from gradwatch.record.cuts.marks import Marks
from gradwatch.record.torch import modes, nodes, tensors
from gradwatch.trace.cuts import Gap, GapKind
from gradwatch.trace.model import REBIND_OP, Call


def kind_of(call: Call, target: Tensor) -> GapKind | None:
    """None for a write that autograd records, or whose target had no graph to add to."""
    storage, whole = storages.of(target), tensors.base(target)
    is_trained = whole.requires_grad and whole.is_leaf
    if is_trained or tensors.is_parameter(whole) or (storage.memory and storage.memory.parameter):
        return GapKind.WEIGHT
    if call.op == REBIND_OP or storage.has_own_counter(target, call.time):
        return GapKind.DATA
    return GapKind.GRADIENTS_OFF if whole.requires_grad and not modes.is_grad_enabled() else None


def note(kind: GapKind, call: Call, target: Tensor, attached: list[Tensor], carried: Marks) -> None:
    if kind is GapKind.WEIGHT:
        if log.here.log.step:
            return
        # A copy or an average of other weights is meant to be cut.
        attached = [one for one in attached if nodes.as_it_stands(one) is not None]
        carried = tuple(filter(_has_computed_values, carried))
    if attached or carried:
        storage = storages.of(target)
        gaps = sketches.onward(kind, call, attached, carried)
        storage.bypasses = marks.joined((*gaps, *storage.bypasses))  # the first gets the blame


def _has_computed_values(gap: Gap) -> bool:
    return gap.kind is GapKind.GRADIENTS_OFF or any(not source.leaf for source in gap.inputs)
