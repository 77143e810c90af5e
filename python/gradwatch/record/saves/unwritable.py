"""The evidence for a write that the tensor itself rules out, whatever its graph."""

from collections.abc import Callable

from torch import Tensor

from gradwatch.record.saves.refused import as_made
from gradwatch.record.silent.copies import without_repeats
from gradwatch.record.torch import nodes, tensors
from gradwatch.trace.incident import Incident
from gradwatch.trace.model import Call, IncidentKind


def _is_expanded(target: Tensor, operands: list[Tensor]) -> bool:
    region = tensors.region(target)
    return without_repeats(region).shape != region.shape


def _is_also_read(target: Tensor, operands: list[Tensor]) -> bool:
    return tensors.tensor_addresses(operands).count(tensors.address(target)) > 1


_IS_AT_FAULT: dict[IncidentKind, Callable[[Tensor, list[Tensor]], bool]] = {
    IncidentKind.INFERENCE_WRITE: lambda target, _: target.is_inference(),
    IncidentKind.EXPANDED: _is_expanded,
    IncidentKind.OVERLAP: _is_also_read,
}


def explain(
    call: Call, error: BaseException, operands: list[Tensor], targets: list[Tensor]
) -> Incident | None:
    kind = nodes.read_write_error(error)
    for target in targets:
        if kind and _IS_AT_FAULT[kind](target, operands):
            return Incident(kind, save=as_made(target, call), message=str(error), refused=call)
    return None
