"""Classifying a story from its evidence. Each cause has its wording, and a section in the docs."""

from enum import StrEnum, auto

from gradwatch.diagnose.story import Story
from gradwatch.trace.model import (
    ACCUMULATE_OP,
    REBIND_OP,
    Keeping,
    Node,
    Save,
    Sight,
    Trouble,
    Write,
)


class Cause(StrEnum):
    ACTIVATION_OVERWRITTEN = auto()
    INPLACE_MODULE = auto()
    VIEW_OR_ALIAS = auto()
    BUFFER_REUSED = auto()
    WEIGHTS_UPDATED = auto()
    GRAPH_CARRIED_OVER = auto()
    WRITE_DURING_BACKWARD = auto()
    GRAD_ACCUMULATED = auto()
    INSIDE_PYTORCH = auto()
    UNKNOWN = auto()

    DATA_WRITE = auto()
    DATA_REBOUND = auto()
    FUSED_OPTIMIZER = auto()
    SHARED_MEMORY = auto()
    RUNNING_STATISTICS = auto()
    HOOKS_SKIP_CHECK = auto()
    CHECKPOINT_RECOMPUTED = auto()
    KEPT_ON_CTX = auto()
    UNCOUNTED_WRITE = auto()

    BACKWARD_TWICE = auto()
    DETACHED_IN_PLACE = auto()
    LEAF_WRITTEN = auto()
    MULTI_OUTPUT_VIEW = auto()
    FUNCTION_VIEW = auto()
    NO_GRAD_VIEW = auto()
    STALE_VIEW = auto()


RELATED = {
    Trouble.FREED: Cause.BACKWARD_TWICE,
    Trouble.DETACHED: Cause.DETACHED_IN_PLACE,
    Trouble.LEAF: Cause.LEAF_WRITTEN,
    Trouble.LEAF_VIEW: Cause.LEAF_WRITTEN,
    Trouble.MULTI_VIEW: Cause.MULTI_OUTPUT_VIEW,
    Trouble.FUNCTION_VIEW: Cause.FUNCTION_VIEW,
    Trouble.NO_GRAD_VIEW: Cause.NO_GRAD_VIEW,
    Trouble.STALE_VIEW: Cause.STALE_VIEW,
}
_UNCHECKED = {
    Keeping.REREAD: Cause.CHECKPOINT_RECOMPUTED,
    Keeping.STASHED: Cause.KEPT_ON_CTX,
}


def classify(story: Story) -> Cause:
    save, write = story.save, story.write
    if story.trouble in RELATED:
        return RELATED[story.trouble]
    if save is None or write is None:
        return Cause.UNKNOWN
    bumped = any(hit.bumped for hit in save.hits if hit.write is write)
    if story.trouble is Trouble.SILENT or not bumped:
        return _silent_cause(save, write, bumped)
    return _error_cause(story, save, write)


def _silent_cause(save: Save, write: Write, bumped: bool) -> Cause:
    if save.keeping in _UNCHECKED:
        return _UNCHECKED[save.keeping]
    if bumped:
        return Cause.HOOKS_SKIP_CHECK if save.keeping is Keeping.HOOKED else Cause.UNCOUNTED_WRITE
    if write.sight is not Sight.CALL:
        return Cause.SHARED_MEMORY
    if write.op == REBIND_OP:
        return Cause.DATA_REBOUND
    if write.after > write.before:
        return Cause.DATA_WRITE
    if write.op.endswith("_norm"):
        return Cause.RUNNING_STATISTICS
    return Cause.FUSED_OPTIMIZER if write.call.step else Cause.UNCOUNTED_WRITE


def _error_cause(story: Story, save: Save, write: Write) -> Cause:
    if write.sight is Sight.INSIDE:
        return Cause.INSIDE_PYTORCH
    if write.sight is not Sight.CALL:
        return Cause.UNKNOWN
    if write.op == ACCUMULATE_OP:
        return Cause.GRAD_ACCUMULATED
    if write.call.in_backward and not (save.call and save.call.in_backward):
        return Cause.WRITE_DURING_BACKWARD
    if is_repeated(story) or (is_weight(save, write) and feeds_another_model(story)):
        return Cause.GRAPH_CARRIED_OVER
    if is_weight(save, write):
        return Cause.WEIGHTS_UPDATED
    if story.namer.inplace_module(write.call):
        return Cause.INPLACE_MODULE
    if not (save.requires_grad or save.is_result):
        return Cause.BUFFER_REUSED
    if save.chain or (write.target and write.target.chain):
        return Cause.VIEW_OR_ALIAS
    return Cause.ACTIVATION_OVERWRITTEN


def is_weight(save: Save, write: Write) -> bool:
    """A plain leaf counts if it has a gradient and is updated as a whole, unlike sample points."""
    is_update = write.target and write.target.has_grad and write.op != "__setitem__"
    return save.memory.parameter or bool(write.call.step or is_update)


def is_repeated(story: Story) -> bool:
    """This line ran backward once already since the save: in a loop, or a cell run again."""
    backward, saved = story.incident.backward, story.saving_call
    here = story.backward_site
    if not (backward and saved and here and here.code):
        return False
    passes = filter(None, (*backward.earlier, story.incident.previous_pass))
    since = (run.call for run in passes if saved.time < run.call.time <= story.turning_point)
    return any((site := story.sites.of(call)) and site.code == here.code for call in since)


def follows_backward(story: Story) -> bool:
    """Another backward ran since the save, so there are two losses in play."""
    backward, saved = story.incident.backward, story.saving_call
    earlier = backward.earlier if backward else []
    return any(run.call.time > (saved.time if saved else 0) for run in earlier)


def is_freed_by_grad(story: Story) -> bool:
    """`autograd.grad` freed the graph, in this very step or for another row of a Jacobian."""
    earlier = story.incident.previous_pass
    by_grad = story.trouble is Trouble.FREED and earlier is not None and earlier.call.op == "grad"
    needed_by_grad = story.backward_call is not None and story.backward_call.op == "grad"
    return by_grad and (needed_by_grad or not is_repeated(story))


def feeds_another_model(story: Story) -> bool:
    """An old result is the input of a new forward pass, not just a term of the loss."""
    return any(not story.is_old(node) and _uses_parameter(node) for node in story.above)


def has_new_forward(story: Story) -> bool:
    return any(not story.is_old(node) and _uses_parameter(node) for node in story.graph)


def _uses_parameter(node: Node) -> bool:
    within_call = (inner for near in node.inputs if near.call is node.call for inner in near.inputs)
    return any(source.leaf and source.leaf.parameter for source in (*node.inputs, *within_call))
