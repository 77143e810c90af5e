"""The graph of a backward pass across its gaps: for an error, or for weights that it missed."""

from collections import deque
from collections.abc import Iterable
from copy import copy
from typing import Any

from torch import Tensor

from gradwatch.record import watches
from gradwatch.record.calls import storages
from gradwatch.record.cuts import calls, following, marks, no_gradient, sketches
from gradwatch.record.saves import refused
from gradwatch.record.torch import nodes, tensors
from gradwatch.trace.cuts import FollowedPass, GapKind, Step, attached
from gradwatch.trace.incident import Incident
from gradwatch.trace.model import Call, IncidentKind, Node, Pass, Save

MOST_PASSES = 12
MOST_STEPS = 8

followed: deque[FollowedPass] = deque(maxlen=MOST_PASSES)
"""The latest that were followed, since watching began."""


def reset() -> None:
    followed.clear()
    no_gradient.reset()
    calls.forget_exits()
    following.reset()


def succeeded(run: Pass, arguments: dict[str, Any], results: Any, earlier: Iterable[Pass]) -> None:
    """For a pass that is followed."""
    if results and not run.create_graph:
        cut = sketches.sever(GapKind.GRADIENT, run.call, tensors.among(arguments["outputs"]))
        for gradient in tensors.among(results):
            marks.put_on_memory(gradient, (cut,))
    if run.call.op != "backward":
        following.spend(following.COST_OF_GRAD)
        return
    if following.has_gaps:
        made = _sketch(run, arguments["outputs"], (), earlier)
        if followed and not followed[-1].steps:
            made.steps = followed[-1].steps
        followed.append(made)
        no_gradient.note_pass(made)
    calls.forget_exits()
    following.count_pass(run.call)


def note_step(step: Call, optimizer: object) -> None:
    """For one that comes after a followed pass."""
    if len(steps := followed[-1].steps) < MOST_STEPS:
        steps.append(Step(step, id(optimizer), nodes.next_sequence_number()))


def explain(
    error: BaseException, run: Pass, arguments: dict[str, Any], earlier: Iterable[Pass]
) -> list[Incident]:
    """If PyTorch found no graph to start from, or could give one of the inputs no gradient."""
    refusal, ends = nodes.read_error(error), arguments["outputs"]
    if refusal and refusal.kind is IncidentKind.INPUT_NOT_REQUIRED:
        unfit = [one for one in tensors.among(arguments["inputs"]) if not one.requires_grad]
        saves = (_as_input(one, _sketch(run, ends, (), earlier)) for one in unfit[:1])
        return [
            Incident(refusal.kind, None, s, refused=run.call, message=str(error)) for s in saves
        ]
    if refusal is None or refusal.kind not in (IncidentKind.NO_GRAPH, IncidentKind.UNUSED):
        return []
    if refusal.kind is IncidentKind.NO_GRAPH:
        ends = [end for end in tensors.among(ends) if not end.requires_grad][:1]
    backward = _sketch(run, ends, arguments.get("inputs") or (), earlier)
    backward.error = type(error).__name__
    backward.was_followed = following.is_on
    alike = (one for one in reversed(followed) if one.run.call.frames == run.call.frames)
    backward.previous = next(alike, None)
    start = next(iter(backward.roots), None)
    return [Incident(refusal.kind, start, backward=backward, message=str(error))] if start else []


def _as_input(tensor: Tensor, backward: FollowedPass) -> Save:
    save = refused.as_made(tensor, backward.run.call)
    memory, graph = save.memory, attached(backward.roots)
    whole = (node.leaf is memory or (node.call and node.call is memory.origin) for node in graph)
    users = (node.call for node in graph if node.call and memory.address in node.call.arguments)
    is_used = any(save.call and call.time > save.call.time for call in users)
    if any(whole) and (memory.parameter or not is_used):
        save.detached_by = save.call
    return save


def _sketch(
    run: Pass, ends: Iterable[Any], inputs: Iterable[Any], earlier: Iterable[Pass]
) -> FollowedPass:
    roots = [_node_of(end, run.call) for end in ends]
    wanted = [sketches.of(end) if isinstance(end, Tensor) else _of_edge(end) for end in inputs]
    made = FollowedPass(run, roots, [], list(earlier), wanted=wanted)
    own = (one for one in made.earlier if one.call.time > watches.unbroken_since)
    made.turns = [one for one in own if one.call.frames == run.call.frames]
    return made


def _of_edge(edge: Any) -> Node:
    return sketches.of_node(edge.node)


def _node_of(end: Any, backward: Call) -> Node:
    if not isinstance(end, Tensor):
        return _of_edge(end)
    if end.requires_grad:
        root = copy(sketches.of(end))  # no later call was fed what came into it
        root.inputs = [*root.inputs, *calls.arriving(backward, [end])]
        return root
    gaps = marks.joined((*marks.of(end), *calls.arriving(backward, [end])))
    origin = storages.of(end).origin
    if not gaps and (switched_off := _last_without_gradients(origin)):
        gaps = (sketches.gap(GapKind.GRADIENTS_OFF, switched_off, (), severs=True),)
    last = sketches.gap(GapKind.END, origin or backward, gaps)
    last.call, last.shape, last.dtype = origin, tensors.shape(end), end.dtype
    return last


def _last_without_gradients(call: Call | None) -> Call | None:
    """With no marks to go by, it goes back through first arguments, as far as they still live."""
    while call and not call.gradients_off:
        storage = storages.known.get(next(iter(call.arguments), 0))
        origin = storage.origin if storage else None
        call = origin if origin and origin.time < call.time else None
    return call
