"""The evidence for a forward call that PyTorch refused."""

from torch import Tensor

from gradwatch.record.calls import log, storages
from gradwatch.record.saves import graph, writes
from gradwatch.record.torch import nodes, tensors
from gradwatch.trace import graphs
from gradwatch.trace.incident import Incident
from gradwatch.trace.model import REENTRANT_CHECKPOINT_OP, Call, IncidentKind, Save, Write

_RAISED_BY_BACKWARD = (
    IncidentKind.VERSION,
    IncidentKind.FREED,
    IncidentKind.DETACHED,
    IncidentKind.NO_GRAPH,
    IncidentKind.UNUSED,
    IncidentKind.INPUT_NOT_REQUIRED,
)


def explain(
    call: Call, error: BaseException, operands: list[Tensor], targets: list[Tensor]
) -> Incident | None:
    refusal = nodes.read_error(error)
    if refusal is None or refusal.kind in _RAISED_BY_BACKWARD:
        return None
    incident = Incident(refusal.kind, message=str(error), refused=call)
    if refusal.kind is IncidentKind.STALE_VIEW:
        tensor = next(filter(_is_forbidden_view, operands), None)
    elif refusal.kind is IncidentKind.INFERENCE:
        tensor = next(filter(Tensor.is_inference, operands), None)
    else:
        suspects = targets or operands
        tensor = next((tensor for tensor in suspects if tensor.requires_grad), None)
        tensor = suspects[0] if tensor is None and suspects else tensor
    if tensor is None:
        return incident
    incident.save = save = as_made(tensor, call)
    memory, version = save.memory, save.version
    if refusal.kind is IncidentKind.INFERENCE:
        return incident
    if refusal.kind is IncidentKind.STALE_VIEW:
        since = save.call.time if save.call else 0
        bumps = [write for write in memory.writes or () if write.after > write.before]
        incident.writes = [write for write in bumps if write.call.time > since]
        return incident
    write = Write(call, call.op, memory, version, version)
    write.target = writes.describe_target(write, tensor, operands)
    write.target.is_checkpoint_input = not write.target.parameter and _is_checkpoint_input(tensor)
    read = [other for other in operands if other is not tensor]
    sources = [*filter(None, map(nodes.of, read))]
    behind = graphs.reachable(graph.record(sources))
    write.target.from_itself = any(node.leaf is memory for node in behind)
    others = {node.leaf for node in behind if node.leaf} - {memory}
    bare = (tensors.address(one) for one in read if one.requires_grad and not nodes.of(one))
    write.target.other_leaves = frozenset({*bare, *(m.address for m in others)} - {memory.address})
    write.target.from_other_shapes = any(leaf.shape != memory.shape for leaf in others)
    if others:
        write.target.through_a_gradient = any(n.call and n.call.op == "grad" for n in behind)
    incident.writes = [write]
    if refusal.kind in (IncidentKind.MULTI_VIEW, IncidentKind.FUNCTION_VIEW) and (
        real := nodes.of(tensor)
    ):
        (incident.node,) = graph.record([real])
    return incident


def _is_checkpoint_input(tensor: Tensor) -> bool:
    call = log.running_nodes_call()
    given = call.arguments if call and call.op == REENTRANT_CHECKPOINT_OP else ()
    return tensors.address(tensor) in given


def as_made(tensor: Tensor, use: Call) -> Save:
    """The record of a tensor that no node has saved. Its call is the one that made it."""
    memory, identity = storages.memory_of(tensor), tensors.identity(tensor)
    version = max(tensors.version(tensor), 0)
    chain = storages.of(tensor).alias_chain(identity, use.time)
    made_by = chain[-1] if chain else memory.maker
    save = Save("tensor", made_by, memory, tensors.region(tensor), identity, version, version)
    save.chain = chain
    return save


def _is_forbidden_view(tensor: Tensor) -> bool:
    try:
        tensor.grad_fn  # noqa: B018
    except RuntimeError:
        return True
    return False
