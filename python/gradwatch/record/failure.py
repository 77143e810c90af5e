"""From one of PyTorch's errors to the evidence for it. PyTorch's own checks are the judge."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor

from gradwatch.record import graph, internals, memories
from gradwatch.record.internals import RealNode, Refusal
from gradwatch.record.ledger import describe_target
from gradwatch.trace import graphs
from gradwatch.trace.model import Call, Incident, Keeping, Node, Save, Trouble, Write

if TYPE_CHECKING:
    from gradwatch.record.backward import Run


def is_freed(real: RealNode) -> bool:
    return any(refusal.trouble is Trouble.FREED for _, refusal in internals.refusals(real))


def refusals_of(node: Node, real: RealNode) -> list[tuple[str, Refusal]]:
    if node.name == "torch::autograd::CopySlices":
        runs_user_code = node.call is not None and node.call.op.endswith(".apply")
        refusal = None if runs_user_code else internals.rehearse(real)
        return [("tensor", refusal)] if refusal else []
    if not internals.PEEKS_AT_SAVED and node.hooked:
        return []
    return list(internals.refusals(real))


def explain_backward(run: Run, error: BaseException) -> list[Incident]:
    """The incident that PyTorch raised, then every other stale tensor in the way of this pass."""
    raised = internals.read_error(error)
    if raised is None:
        return []
    order = graphs.engine_order(run.backward.executing)
    refused = [
        (node, slot, refusal)
        for node in order
        for slot, refusal in refusals_of(node, run.real[node])
    ]
    stale = {}
    for node, slot, refusal in refused:
        if refusal.trouble is Trouble.VERSION and not _ran_before_write(run, node):
            stale[run.state.graph.stale_save(node, run.real[node], slot, refusal, order)] = (
                node,
                refusal,
            )
            # A custom Function reports only the first of its stale tensors.
            for save in node.saves:
                if save.keeping is Keeping.CHECKED and save.seen_version > save.version:
                    stale.setdefault(save, (node, refusal._replace(shape=(-1,))))

    if raised.trouble is Trouble.VERSION:
        first = _version_incident(run, raised, stale, order)
    elif raised.trouble is Trouble.FREED:
        freed = [node for node, _, refusal in refused if refusal.trouble is Trouble.FREED]
        first = _freed_incident(run, freed)
    elif raised.trouble is Trouble.DETACHED:
        first = _detached_incident(order)
    else:
        nodes = [node for node, _, refusal in refused if refusal.trouble is raised.trouble]
        first = _stale_view_incident(run, raised.trouble, nodes)
    first.message = str(error)
    run.backward.failed_at = first.node
    incidents = [first] + [
        run.state.ledger.incident(Trouble.NEXT_VERSION, save, node)
        for save, (node, _) in stale.items()
        if save is not first.save
    ]
    for incident in incidents:
        incident.backward = run.backward
    return incidents


def _ran_before_write(run: Run, node: Node) -> bool:
    """A write during a pass that retains its graph also spoils nodes that have already run."""
    bumps = [hit.write for save in node.saves for hit in save.hits if hit.bumped]
    if not bumps or any(write.call.time <= run.call.time for write in bumps):
        return False
    if any(not write.call.in_backward for write in bumps):
        return False
    return run.silent.reached.get(node, 0) < min(write.call.time for write in bumps)


def _version_incident(
    run: Run, raised: Refusal, stale: dict[Save, tuple[Node, Refusal]], order: list[Node]
) -> Incident:
    ledger = run.state.ledger
    fitting = [(save, node) for save, (node, refusal) in stale.items() if refusal == raised]
    if fitting:
        # The error cannot tell a layer's bias from its weight, and the weight is what matters.
        node = fitting[0][1]
        saves = (save for save, holder in fitting if holder is node)
        return ledger.incident(Trouble.VERSION, min(saves, key=lambda s: s.slot == "bias"), node)
    # No visible slot is at fault: the node hides its saves, or a checkpoint checked its inputs.
    guesses = ((node, s) for node in order for s in node.saves if s.keeping is Keeping.GUESSED)
    for node, save in guesses:
        fits = tuple(save.region.shape) == raised.shape and graph.matches(save, raised)
        if fits and save.version == raised.expected and save.hits:
            return ledger.incident(Trouble.VERSION, save, node)
    return ledger.incident(Trouble.VERSION, graph.placeholder("tensor", None, raised))


def _freed_incident(run: Run, freed: list[Node]) -> Incident:
    # Unless it retains its graph, this pass has freed the nodes that it ran, too.
    node = next((n for n in freed if run.backward.run.retain_graph or _was_freed(n, run)), None)
    return Incident(Trouble.FREED, node, previous_pass=node.last_pass if node else None)


def _stale_view_incident(run: Run, trouble: Trouble, nodes: list[Node]) -> Incident:
    """A saved view went stale, and PyTorch met the view's error while wording the version's."""
    for node in nodes:
        for save in node.saves:
            if any(hit.bumped for hit in save.hits):
                return run.state.ledger.incident(trouble, save, node)
    return Incident(trouble)


def _detached_incident(order: list[Node]) -> Incident:
    for node in order:
        for save in node.saves:
            if call := save.detached_by:
                write = Write(call, call.op, save.memory, save.version, save.version)
                return Incident(Trouble.DETACHED, node, save, [write])
    return Incident(Trouble.DETACHED)


def _was_freed(node: Node, run: Run) -> bool:
    if run.state.recordings[-1].after_the_fact:
        return False
    if isinstance(run.real[node], internals.CustomNode) and node.call and not node.saves:
        return False  # its backward never asks for saved tensors
    return node.freed_unwatched or (node.last_pass is not None and not node.last_pass.retain_graph)


def explain_call(
    call: Call, error: BaseException, tensors: list[Tensor], targets: list[Tensor]
) -> Incident | None:
    """The evidence for a forward call that PyTorch refused."""
    refusal = internals.read_error(error)
    if refusal is None or refusal.trouble in (Trouble.VERSION, Trouble.FREED, Trouble.DETACHED):
        return None
    incident = Incident(refusal.trouble, message=str(error), refused=call)
    if refusal.trouble is Trouble.STALE_VIEW:
        tensor = next(filter(_is_forbidden_view, tensors), None)
    else:
        suspects = targets or tensors
        tensor = next((tensor for tensor in suspects if tensor.requires_grad), None)
        tensor = suspects[0] if tensor is None and suspects else tensor
    if tensor is None:
        return incident
    memory, identity = memories.of(tensor), internals.identity(tensor)
    version = internals.version(tensor)
    chain = memories.alias_chain(memory, identity, call.time)
    made_by = chain[-1] if chain else memory.made_leaf or memory.origin
    region = memories.region_of(tensor)
    incident.save = Save("tensor", made_by, memory, region, identity, version, version, None)
    incident.save.chain = chain
    if refusal.trouble is Trouble.STALE_VIEW:
        since = made_by.time if made_by else 0
        bumps = [write for write in memory.writes or () if write.after > write.before]
        incident.writes = [write for write in bumps if write.call.time > since]
    else:
        write = Write(call, call.op, memory, version, version)
        write.target = describe_target(write, tensor, tensors)
        sources = (
            graph.record_of(graph.node_of(other)) for other in tensors if other is not tensor
        )
        behind = graphs.reachable(filter(None, sources))
        write.target.from_itself = any(node.leaf is memory for node in behind)
        incident.writes = [write]
        if refusal.trouble in (Trouble.MULTI_VIEW, Trouble.FUNCTION_VIEW):
            incident.node = graph.record_of(tensor.grad_fn)
    return incident


def _is_forbidden_view(tensor: Tensor) -> bool:
    try:
        tensor.grad_fn  # noqa: B018
    except RuntimeError:
        return True
    return False
