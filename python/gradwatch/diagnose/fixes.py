"""Choosing and ranking the fixes for a cause."""

from dataclasses import replace

from gradwatch.diagnose import old_graphs, rewrites
from gradwatch.diagnose.advice import Fix, advice
from gradwatch.diagnose.arrays import copy_array
from gradwatch.diagnose.carriers import is_appended
from gradwatch.diagnose.causes import (
    Cause,
    follows_backward,
    has_new_forward,
    is_freed_by_grad,
    is_repeated,
    is_weight,
)
from gradwatch.diagnose.refused import for_refused_write
from gradwatch.diagnose.source import edits
from gradwatch.diagnose.story import Story
from gradwatch.diagnose.untrained import find_cut
from gradwatch.trace.model import Keeping, Sight
from gradwatch.wording import code, listing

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
        # It is no use to move a write up if it stands above the save already.
        keys = sorted(_ADVICE[cause], key=lambda k: k == "write_first" and story.is_write_repeated)
        found = [advice(story, key) for key in keys]
    elif cause in (Cause.GRAPH_CARRIED_OVER, Cause.BACKWARD_TWICE):
        found = _for_old_graph(story, cause)
    elif cause in _REFUSED_WRITES:
        found = for_refused_write(story, cause)
    elif cause is Cause.UNKNOWN:
        unwatched = story.write is None or story.write.sight is Sight.UNWATCHED
        found = [
            *rewrites.at_the_save(story),
            advice(story, "watch_more" if unwatched else "write_first"),
        ]
    elif (
        story.save
        and story.write
        and is_weight(story.save, story.write)
        and cause not in _FALLBACKS
    ):
        found = [*_detach_untrained(story), *_for_weights(story)]
    else:
        found = _for_overwrite(story, cause)
    return found[:MOST_FIXES]


def _for_overwrite(story: Story, cause: Cause) -> list[Fix]:
    at_write = [] if cause is Cause.WRITE_DURING_BACKWARD else list(rewrites.at_the_write(story))
    at_save = list(rewrites.at_the_save(story))
    by_function = story.saving_call is not None and story.saving_call.op.endswith(".apply")
    if by_function and story.write and story.write.call.in_backward:
        return [advice(story, "copy_by_hand")]  # its own backward may be the writer
    ranked = at_save + at_write if cause is Cause.BUFFER_REUSED else at_write + at_save
    ranked.sort(key=lambda fix: not fix.keeps_result)
    is_likely = cause is Cause.INPLACE_MODULE or rewrites.is_handed_back(story)
    is_enough = any(fix.keeps_result or is_likely for fix in ranked)
    if cause is Cause.KEPT_ON_CTX:
        ranked.insert(int(is_enough), advice(story, _FALLBACKS[cause]))
    elif not is_enough or (cause in _FALLBACKS and len(ranked) < 2):
        sure = len(ranked) if is_enough else sum(fix.keeps_result for fix in ranked)
        ranked.insert(sure, advice(story, _by_hand(story, cause)))
    return [*copy_array(story), *ranked]


def _moving_the_write(story: Story) -> str:
    return "write_once" if story.is_write_repeated else "write_first"


def _by_hand(story: Story, cause: Cause) -> str:
    if cause in _FALLBACKS:
        return _moving_the_write(story) if _FALLBACKS[cause] == "write_first" else _FALLBACKS[cause]
    if cause is Cause.INPLACE_MODULE:
        return "module_by_hand"
    return "rebuild" if rewrites.is_for_others(story) else "copy_by_hand"


def _detach_untrained(story: Story) -> list[Fix]:
    cut = find_cut(story)
    names = listing(list(map(code, cut.names))) if cut else ""
    return [advice(story, "detach_here", cut.edit, carriers=names)] if cut else []


def _for_weights(story: Story) -> list[Fix]:
    """After a training update, only the user knows which weights the gradient is meant for."""
    if follows_backward(story) and story.is_write_repeated:
        return [advice(story, "backward_each"), advice(story, "forward_again")]
    if follows_backward(story):
        # A backward that also covers a later forward pass cannot simply be moved.
        is_mixed = story.carrier_names and has_new_forward(story)
        return [
            advice(story, "forward_again"),
            advice(story, "gradient_first" if is_mixed else "backward_first"),
        ]
    if story.write and story.write.call.step:
        return [advice(story, "backward_first"), advice(story, "forward_again")]
    hooked = story.save is not None and story.save.keeping is Keeping.HOOKED
    return [
        *([] if hooked else rewrites.at_the_save(story)),
        advice(story, _moving_the_write(story)),
    ]


def _for_old_graph(story: Story, cause: Cause) -> list[Fix]:
    in_list = any(is_appended(story, old) for old, new in story.handovers if new)
    detach = advice(story, "detach_items" if in_list else "detach")
    recompute = advice(story, "recompute")
    if is_freed_by_grad(story) and not old_graphs.was_trained_between(story):
        return _keep_graph(story)
    if cause is Cause.BACKWARD_TWICE and not is_repeated(story):
        if not old_graphs.step_came_between(story):
            return [advice(story, "one_backward"), detach, recompute]
        has_new_use = any(new for _, new in story.handovers)
        if has_new_use and not old_graphs.was_trained_between(story):
            return [advice(story, "detach_earlier"), recompute]
    if old_graphs.is_collected(story):
        if has_new_forward(story) or old_graphs.has_new_term(story):
            return [advice(story, "start_afresh")]
        is_one_job = old_graphs.is_taken_one_by_one(story) and not story.has_several_optimizers
        return [advice(story, "one_step"), recompute] if is_one_job else [recompute]
    if not old_graphs.can_detach(story):
        return [recompute]
    is_still_trained = old_graphs.is_still_trained(story)
    if not is_still_trained and (edit := old_graphs.detach_edit(story)):
        return [replace(detach, edit=edit), recompute]
    if in_this_loss := _detach_untrained(story):
        return [*in_this_loss, recompute]
    if is_still_trained:
        # It may be a constant, like an old policy's output, or a term that is meant to learn.
        return [detach, recompute] if old_graphs.is_old_output(story) else [recompute, detach]
    two_losses = cause is Cause.GRAPH_CARRIED_OVER and not is_repeated(story)
    if two_losses and old_graphs.is_updated_next(story):
        return [recompute, advice(story, "backward_first"), detach]
    return [detach, recompute, *([advice(story, "backward_first")] if two_losses else [])]


def _keep_graph(story: Story) -> list[Fix]:
    earlier = story.incident.previous_pass
    found = story.syntax.of(earlier.call) if earlier else None
    is_own_call = found and found[0].text(found[1]).partition("(")[0].endswith("grad")
    create, retain = (
        advice(story, name, edits.with_graph_kept(*found, name) if found and is_own_call else None)
        for name in ("create_graph", "retain_graph")
    )
    by_backward = story.backward_call is not None and story.backward_call.op == "backward"
    # A loss that went on from the old graph with no new forward pass took that gradient in.
    is_in_loss = any(new for _, new in story.handovers) and not has_new_forward(story)
    return [create, retain] if by_backward and is_in_loss else [retain, replace(create, edit=None)]
