"""One look, when a watch stops, at whether the weights that it trained are still finite."""

from collections.abc import Iterator

import torch
from torch import Tensor

from gradwatch.record.calls import modules, storages
from gradwatch.record.calls.entries import maker
from gradwatch.record.cuts import sketches
from gradwatch.record.nans import overflows, scaling, values
from gradwatch.record.saves.names import Namespace, Variables, variables_in
from gradwatch.record.silent import fingerprints
from gradwatch.record.torch import entrances, nodes, tensors
from gradwatch.trace import graphs
from gradwatch.trace.frames import instruction_key
from gradwatch.trace.model import Node, Region
from gradwatch.trace.recording import Recording


def look(recording: Recording, variables: Variables, namespace: Namespace) -> None:
    """`variables` are those in its picture, which the last loss of a long loop is not."""
    if not (recording.backwards and values.can_be_read()):
        return
    graph: list[Node] = []
    for one in recording.backwards.values():
        graph += graphs.reachable(one.roots) if one.run.has_inputs else one.executing
    leaves = {(node.leaf.address, node.identity): node for node in graph if node.leaf}
    # Under a GradScaler, a gradient that overflowed is skipped.
    tops = (
        node
        for one in recording.backwards.values()
        for node in one.executing[: scaling.NODES_ON_TOP]
    )
    scaled = [node for node in tops if node.call and overflows.is_by_scaler(node.call)]
    recording.spoiled_weights, recording.spoiled_gradients = [], []
    for tensor in {tensors.identity(one): one for one in _candidates(variables)}.values():
        node = leaves.get((tensors.address(tensor), tensors.identity(tensor)))
        if node or _was_updated(tensor, recording.started):
            if not (values.is_finite(tensor) or _is_masked(tensor)):
                recording.spoiled_weights.append(node or sketches.leaf(tensor))
            elif node and not (scaled or tensor.grad is None or values.is_finite(tensor.grad)):
                recording.spoiled_gradients.append(node)
    if scaled and not recording.spoiled_weights:
        recording.spoiled_weights = _spoiled_losses(scaled, namespace, recording.started)
        recording.has_collapsed_scale = any(one < scaling.LEAST_SCALE for one in _scales(recording))


def _scales(recording: Recording) -> Iterator[float]:
    """Those of the GradScalers that it saw updated, and that are still alive."""
    updates = (one for one in recording.operations.values() if one.call.op == "_amp_update_scale_")
    for memory in {write.memory for one in updates for write in one.writes}:
        storage = storages.known.get(memory.address)
        if storage and storage.memory is memory and memory.dtype.is_floating_point:
            yield from fingerprints.values(storage(), Region(0, (1,), (1,), memory.dtype)) or ()


def _spoiled_losses(scaled: list[Node], namespace: Namespace, since: int) -> list[Node]:
    """A GradScaler keeps the weights finite, but no scale is to blame for the loss itself."""
    below = graphs.reachable(source for node in scaled for source in node.inputs)
    by_site = {instruction_key(node.call): node for node in below if node.call and node.is_result}
    found = []
    for _, loss in variables_in(namespace):
        if isinstance(loss, Tensor) and tensors.base(loss) is loss and not tensors.shape(loss):
            entry = maker(real.metadata) if (real := nodes.of(loss)) else None
            if entry and entry.call.time > since and not overflows.is_by_scaler(entry.call):
                node = by_site.get(instruction_key(entry.call))
                if node and not (tensors.is_wrapper(loss) or values.is_finite(loss)):
                    found.append(node)
    return found


def _was_updated(weight: Tensor, since: int) -> bool:
    """A line's picture shows only one of the models that it has trained."""
    storage = storages.known.get(tensors.address(weight))
    last = storage.last_write if storage else None
    # To ask a view whether it is a leaf would rebuild its node.
    is_trained = tensors.base(weight) is weight and weight.is_leaf and weight.requires_grad
    if not (last and last.call.time > since and is_trained):
        return False
    return last.call.step is not None or weight.grad is not None  # and so no initialisation


def _candidates(variables: Variables) -> list[Tensor]:
    members = (entrances.module_members(one)[1].values() for one in modules.alive())
    named = [value for _, value in variables if isinstance(value, Tensor)]
    return tensors.among([*map(list, members), named])


def _is_masked(weight: Tensor) -> bool:
    """Minus infinity rules a choice out, as among the transitions of a CRF."""
    return not weight.is_sparse and bool((weight.detach().real < torch.inf).all())
