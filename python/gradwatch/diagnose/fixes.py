"""Choosing and ranking the fixes for a cause."""

from dataclasses import replace

from gradwatch.diagnose import carried, edits, rewrites
from gradwatch.diagnose.causes import Cause, has_new_forward, is_repeated, is_weight
from gradwatch.diagnose.edits import Edit
from gradwatch.diagnose.rewrites import Fix
from gradwatch.diagnose.story import Story
from gradwatch.diagnose.wording import entry, say, sentence
from gradwatch.trace.model import Call, Keeping, Sight

MOST_FIXES = 3
_ADVICE = {
    Cause.INSIDE_PYTORCH: ["spell_out"],
    Cause.CHECKPOINT_RECOMPUTED: ["write_first", "checkpoint_argument"],
    Cause.RUNNING_STATISTICS: ["write_first"],
    Cause.DETACHED_IN_PLACE: ["set_to_none"],
    Cause.STALE_VIEW: ["view_later"],
}
_FALLBACKS = {
    Cause.WRITE_DURING_BACKWARD: "write_after_backward",
    Cause.KEPT_ON_CTX: "save_for_backward",
    Cause.BUFFER_REUSED: "write_first",
    Cause.DATA_REBOUND: "write_first",
    Cause.SHARED_MEMORY: "write_first",
    Cause.GRAD_ACCUMULATED: "write_first",
}
_REFUSED_WRITES = (
    Cause.LEAF_WRITTEN,
    Cause.MULTI_OUTPUT_VIEW,
    Cause.FUNCTION_VIEW,
    Cause.NO_GRAD_VIEW,
)


def fixes(story: Story, cause: Cause) -> list[Fix]:
    """Best first, and never none."""
    if cause is Cause.CHECKPOINT_RECOMPUTED and story.write and story.write.call.step:
        found = _for_weights(story)
    elif cause in _ADVICE:
        found = [_advice(story, key) for key in _ADVICE[cause]]
    elif cause in (Cause.GRAPH_CARRIED_OVER, Cause.BACKWARD_TWICE):
        found = _for_old_graph(story, cause)
    elif cause in _REFUSED_WRITES:
        found = _for_refused_write(story, cause)
    elif cause is Cause.UNKNOWN:
        unwatched = story.write is None or story.write.sight is Sight.UNWATCHED
        found = [
            *rewrites.at_the_save(story),
            _advice(story, "watch_more" if unwatched else "write_first"),
        ]
    elif (
        story.save
        and story.write
        and is_weight(story.save, story.write)
        and cause not in _FALLBACKS
    ):
        found = _for_weights(story)
    else:
        found = _for_overwrite(story, cause)
    return found[:MOST_FIXES]


def _advice(story: Story, key: str, edit: Edit | None = None) -> Fix:
    title = sentence(f"fix.{key}.title", **story.words)
    sketch = _sketch(story, key) if entry(f"fix.{key}.sketch") else None
    return Fix(title, say(f"fix.{key}.effect"), edit=edit, sketch=sketch)


def _sketch(story: Story, key: str) -> str | None:
    """The user's own lines in the order that the choice needs."""
    calls = (story.saving_call, story.write.call if story.write else None, story.backward_call)
    saved, write, backward = (_outer_statement(story, call, calls) for call in calls)
    if not (saved and write and backward):
        return None
    shares_graph = (
        _follows_backward(story)
        and story.has_several_optimizers
        and backward.endswith(".backward()")
    )
    inputs = backward[:-1] + "inputs=[...])" if shares_graph else backward
    words = {"saved_code": saved, "write_code": write, "backward_code": backward}
    return say(
        f"fix.{key}.sketch",
        **words,
        backward_inputs=inputs,
        carrier_code=", ".join(story.carrier_names[:1]),
    )


def _outer_statement(
    story: Story, call: Call | None, together: tuple[Call | None, ...]
) -> str | None:
    """The call's one-line statement in the innermost function that all the calls went through."""
    stacks = [story.sites.user_stack(other) for other in together if other]
    shared = (
        set.intersection(*({site.function for site in stack} for stack in stacks))
        if stacks
        else set()
    )
    sites = (
        site for site in (story.sites.user_stack(call) if call else ()) if site.function in shared
    )
    found = story.syntax.at(next(sites, None))
    statement = found[0].statement(found[1]) if found else None
    if found and statement and statement.lineno == statement.end_lineno:
        return found[0].text(statement)
    return None


def _for_overwrite(story: Story, cause: Cause) -> list[Fix]:
    at_write = [] if cause is Cause.WRITE_DURING_BACKWARD else list(rewrites.at_the_write(story))
    at_save = list(rewrites.at_the_save(story))
    by_function = story.saving_call is not None and story.saving_call.op.endswith(".apply")
    if by_function and story.write and story.write.call.in_backward:
        return [_advice(story, "copy_by_hand")]  # its own backward may be the writer
    ranked = at_save + at_write if cause is Cause.BUFFER_REUSED else at_write + at_save
    ranked.sort(key=lambda fix: not fix.keeps_result)
    is_enough = any(fix.keeps_result or cause is Cause.INPLACE_MODULE for fix in ranked)
    if not is_enough or (cause in _FALLBACKS and len(ranked) < 2):
        by_hand = "module_by_hand" if cause is Cause.INPLACE_MODULE else "copy_by_hand"
        sure = sum(fix.keeps_result for fix in ranked)
        ranked.insert(sure, _advice(story, _FALLBACKS.get(cause, by_hand)))
    return ranked


def _for_weights(story: Story) -> list[Fix]:
    """After a training update, only the user knows which weights the gradient is meant for."""
    if _follows_backward(story):
        # A backward that also covers a later forward pass cannot simply be moved.
        is_mixed = story.carrier_names and has_new_forward(story)
        return [
            _advice(story, "forward_again"),
            _advice(story, "gradient_first" if is_mixed else "backward_first"),
        ]
    if story.write and story.write.call.step:
        return [_advice(story, "backward_first"), _advice(story, "forward_again")]
    hooked = story.save is not None and story.save.keeping is Keeping.HOOKED
    return [*([] if hooked else rewrites.at_the_save(story)), _advice(story, "write_first")]


def _follows_backward(story: Story) -> bool:
    """Another backward ran since the save, so there are two losses in play."""
    backward, saved = story.incident.backward, story.saving_call
    earlier = backward.earlier if backward else []
    return any(run.call.time > (saved.time if saved else 0) for run in earlier)


def _for_old_graph(story: Story, cause: Cause) -> list[Fix]:
    recompute, detach = _advice(story, "recompute"), _advice(story, "detach")
    if cause is Cause.BACKWARD_TWICE and not is_repeated(story):
        if not carried.step_came_between(story):
            return [_advice(story, "one_backward"), detach, recompute]
        has_new_use = any(new for _, new in story.handovers)
        if has_new_use and not carried.was_trained_between(story):
            return [_advice(story, "detach_earlier"), recompute]
    if carried.is_collected(story):
        return [_advice(story, "start_afresh")]
    if not carried.can_detach(story):
        return [recompute]
    if carried.is_still_trained(story):
        # It may be a constant, like an old policy's output, or a term that is meant to learn.
        return [detach, recompute] if carried.shares_weights(story) else [recompute, detach]
    if edit := carried.detach_edit(story):
        return [replace(detach, edit=edit), recompute]
    two_losses = cause is Cause.GRAPH_CARRIED_OVER and not is_repeated(story)
    return [detach, recompute, *([_advice(story, "backward_first")] if two_losses else [])]


def _for_refused_write(story: Story, cause: Cause) -> list[Fix]:
    write = story.write
    found = story.syntax.of(write.call) if write else None
    edit = edits.under_no_grad(found[0], found[0].statement(found[1])) if found else None
    unrecorded = [_advice(story, "no_grad", edit)]
    in_forward = write and (write.call.scope or (write.target and write.target.operands_need_grad))
    if cause is Cause.LEAF_WRITTEN and not in_forward:
        return unrecorded
    effect = say("effect.new_tensor")
    rewritten = rewrites.at_the_write(story)
    offers = [replace(fix, effect=effect, keeps_result=False) for fix in rewritten]
    if write and story.namer.inplace_module(write.call):
        return offers or [_advice(story, "module_by_hand")]
    if cause is Cause.MULTI_OUTPUT_VIEW:
        return [*offers, _advice(story, "write_to_base")]
    offers = offers or [_advice(story, "copy_by_hand")]
    return offers + (unrecorded if cause is Cause.NO_GRAD_VIEW else [])
