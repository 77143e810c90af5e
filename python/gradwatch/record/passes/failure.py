"""From the error that a backward raised to the evidence for it. PyTorch's own checks judge."""

from gradwatch.record.passes import stale_saves
from gradwatch.record.passes.examined import ExaminedPass
from gradwatch.record.saves import live
from gradwatch.record.saves.live import LiveSave
from gradwatch.record.torch import nodes, ops
from gradwatch.record.torch.nodes import Refusal
from gradwatch.trace import graphs
from gradwatch.trace.incident import Incident
from gradwatch.trace.model import IncidentKind, KeptAs, Node, Write


def explain(
    examined: ExaminedPass, error: BaseException, reached: dict[Node, int] | None
) -> list[Incident]:
    """The incident that PyTorch raised, then every other stale tensor in the way of this pass.

    `reached` tells when the engine came to the hooked nodes. It is None for an unwatched pass.
    """
    backward = examined.backward
    order = graphs.engine_order(backward.executing)
    raised = nodes.read_error(error)
    if raised is None:
        return _garbled_version_incident(examined, order, error)
    if raised.kind in (IncidentKind.NO_GRAPH, IncidentKind.UNUSED, IncidentKind.INFERENCE):
        return []  # no node of this graph is at fault
    refused = [
        (node, slot, refusal)
        for node in order
        for slot, refusal in stale_saves.refusals_of(node, examined.real[node])
    ]
    stale: dict[LiveSave, Refusal | None] = {}
    for node, slot, refusal in refused:
        if refusal.kind is IncidentKind.VERSION and not _ran_before_write(examined, node, reached):
            stale[stale_saves.refused_save(node, examined.real[node], slot, refusal, order)] = (
                refusal
            )
            # A custom Function reports only the first of its stale tensors.
            for one in live.of(node):
                if one.save.kept_as is KeptAs.CHECKED and one.save.seen_version > one.save.version:
                    stale.setdefault(one)

    alike = [node for node, _, refusal in refused if refusal.kind is raised.kind]
    if raised.kind is IncidentKind.VERSION:
        first = _version_incident(raised, stale, order)
    elif raised.kind is IncidentKind.FREED:
        first = _freed_incident(examined, alike, was_watched=reached is not None)
    elif raised.kind is IncidentKind.DETACHED:
        first = _detached_incident(order)
    else:  # a saved view went stale, and PyTorch met the view's error while wording the version's
        first = _bumped_incident(raised.kind, alike) or Incident(raised.kind)
    first.message, backward.failed_at = str(error), first.node
    others = [
        one.incident(IncidentKind.NEXT_VERSION) for one in stale if one.save is not first.save
    ]
    for incident in (first, *others):
        incident.backward = backward
    return [first, *others]


def _ran_before_write(examined: ExaminedPass, node: Node, reached: dict[Node, int] | None) -> bool:
    """A write during a pass that retains its graph also spoils nodes that have already run."""
    bumps = [hit.write.call for save in node.saves for hit in save.hits if hit.bumped]
    began = examined.backward.run.call.time
    if not bumps or any(call.time <= began or not call.in_backward for call in bumps):
        return False
    return (reached or {}).get(node, 0) < min(call.time for call in bumps)


def _version_incident(
    raised: Refusal, stale: dict[LiveSave, Refusal | None], order: list[Node]
) -> Incident:
    if fitting := [one for one, refusal in stale.items() if refusal == raised]:
        # The error cannot tell a layer's bias from its weight, and the weight is what matters.
        same_node = (one for one in fitting if one.node is fitting[0].node)
        return min(same_node, key=lambda one: one.save.slot == "bias").incident(
            IncidentKind.VERSION
        )
    # No visible slot is at fault: the node hides its saves, or a checkpoint checked its inputs.
    for one in (one for node in order for one in live.of(node)):
        save = one.save
        is_reshaped = any(hit.write.op in ops.RESHAPE_IN_PLACE for hit in save.hits)
        is_alike = is_reshaped or tuple(save.region.shape) == raised.shape
        is_guess = save.kept_as is KeptAs.GUESSED and save.version == raised.expected
        if is_guess and is_alike and save.hits and stale_saves.fits(one, raised):
            return one.incident(IncidentKind.VERSION)
    return stale_saves.placeholder("tensor", None, raised).incident(IncidentKind.VERSION)


def _garbled_version_incident(
    examined: ExaminedPass, order: list[Node], error: BaseException
) -> list[Incident]:
    """For some layouts, such as the jagged one, PyTorch fails while it words the error."""
    for node in order:
        real = examined.real[node]
        for slot, own in nodes.unpacking_errors(real) if examined.can_unpack(node) else ():
            if repr(own) == repr(error) and (stale := stale_saves.moved_save(node, real, slot)):
                incident = stale.incident(IncidentKind.VERSION)
                incident.message, incident.backward = str(error), examined.backward
                examined.backward.failed_at = node
                return [incident]
    return []


def _bumped_incident(incident_kind: IncidentKind, suspects: list[Node]) -> Incident | None:
    saves = (one for node in suspects for one in live.of(node))
    bumped = (one for one in saves if any(hit.bumped for hit in one.save.hits))
    return next((one.incident(incident_kind) for one in bumped), None)


def _freed_incident(examined: ExaminedPass, freed: list[Node], was_watched: bool) -> Incident:
    # Unless it retains its graph, this pass has freed the nodes that it ran, too.
    if not examined.backward.run.retain_graph:
        freed = [node for node in freed if was_watched and _was_freed_before(examined, node)]
    node = next(iter(freed), None)
    return Incident(IncidentKind.FREED, node, previous_pass=node.last_pass if node else None)


def _was_freed_before(examined: ExaminedPass, node: Node) -> bool:
    real = examined.real[node]
    if isinstance(real, nodes.CustomNode) and node.call and not node.saves:
        return False  # its backward never asks for saved tensors
    return node.freed_unwatched or (node.last_pass is not None and not node.last_pass.retain_graph)


def _detached_incident(order: list[Node]) -> Incident:
    for node in order:
        for save in node.saves:
            if call := save.detached_by:
                write = Write(call, call.op, save.memory, save.version, save.version)
                return Incident(IncidentKind.DETACHED, node, save, [write])
    return Incident(IncidentKind.DETACHED)
