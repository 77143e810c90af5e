"""The rankings that several causes share. The first rewrites that apply are the ones offered."""

from gradwatch.diagnose.evidence import aliasing, kept_values, references, side_effects
from gradwatch.diagnose.evidence.carriers import carrier_names
from gradwatch.diagnose.evidence.rounds import lasting_names
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.fixes import (
    caches,
    carried_state,
    copies,
    derived_attributes,
    early_gradient,
    followers,
    forward_again,
    forward_inside,
    handing_on,
    merging,
    one_step,
    out_of_place,
    postponing,
    taking_turns,
    untrained_branch,
)
from gradwatch.diagnose.fixes.fix import Fix, Rewrite, advice, offer
from gradwatch.diagnose.fixes.ranking import first_of, sure, when
from gradwatch.wording import code, listing


def _mixes_old_and_new(story: Story) -> bool:
    """The loss has a new forward pass on the updated weights, so its old term is meant so."""
    training = story.training
    updated = {w for w in training.fresh_weights if training.is_updated(w, story.turning_point)}
    return bool(updated) and not story.feeds_another_model


def _is_no_reference(story: Story) -> bool:
    return not (references.is_reference(story) or references.is_importance(story))


def _is_handed_on(story: Story) -> bool:
    """A state's graph may grow with each step, so a cut beside it would fill the memory."""
    return any(lasting_names(story, story.training.carriers).values())


def _is_for_good(story: Story) -> bool:
    """The old results neither renew themselves, nor fall behind their weights."""
    return story.is_repeated and not (_is_handed_on(story) or story.training.outdated)


def _recompute_by_hand(story: Story) -> Fix:
    return offer(story, "recompute_by_hand", carriers=story.results_among(story.training.to_renew))


def _for_all_carriers(key: str) -> Rewrite:
    """Also those that backward had not come to when it raised."""

    def rewrite(story: Story) -> Fix:
        names = carrier_names(story, [*story.handovers, *story.training.handovers])
        return offer(story, key, carriers=listing([*map(code, names)]) or story.words["carriers"])

    return rewrite


_CUT_THE_UNTRAINED_BRANCH = when(
    lambda story: not references.is_outdated_weight(story),
    first_of(
        untrained_branch.detach_constant,
        untrained_branch.detach_returned,
        untrained_branch.detach_in_this_loss,
        untrained_branch.own_weights_only,
    ),
)

_COMPUTE_AGAIN = first_of(
    caches.drop_decorator,
    caches.empty_after_step,
    forward_again.score_again,
    forward_inside.compute_in_function,
    derived_attributes.make_properties,
)

FOR_AN_OLD_GRAPH: list[Rewrite] = [
    copies.copy_the_start,
    followers.update_without_graph,
    merging.one_backward_for_total,
    postponing.step_after_backward,
    when(lambda story: not _is_handed_on(story), _CUT_THE_UNTRAINED_BRANCH),
    carried_state.reset_sequence_state,
    first_of(carried_state.detach_state, when(_is_handed_on, _CUT_THE_UNTRAINED_BRANCH)),
    carried_state.reset_state,
    handing_on.score_after_step,
    forward_again.spare_from_earlier_loss,
    when(lambda story: not story.passes_since_save, postponing.backward_first),
    when(_mixes_old_and_new, early_gradient.gradient_first),
    when(_is_no_reference, _COMPUTE_AGAIN),
    first_of(
        postponing.backward_first, postponing.write_after_backward, early_gradient.gradient_first
    ),
    first_of(one_step.step_once, one_step.step_after_loop, taking_turns.steps_in_second_loop),
]
"""A step came between forward and backward, or a graph was used again."""

OLD_GRAPH_ADVICE: list[Rewrite] = [
    first_of(
        followers.update_without_graph_by_hand,
        when(references.is_reference, _for_all_carriers("reference_by_hand")),
        when(references.is_importance, _for_all_carriers("importance_by_hand")),
        when(lambda story: story.is_carried_inside, advice("reset_inside")),
        when(_is_for_good, untrained_branch.detach_by_hand),
        carried_state.store_detached_by_hand,
        carried_state.restart_by_hand,
        carried_state.refill_by_hand,
        copies.copy_or_detach_by_hand,
        carried_state.end_state_by_hand,
        carried_state.empty_list_by_hand,
        carried_state.update_in_next_step_by_hand,
        carried_state.stored_results_by_hand,
        when(lambda story: story.is_repeated, _recompute_by_hand),
        when(lambda story: story.write, advice("forward_again_by_hand")),
        advice("recompute_by_hand"),
    )
]

MOVE_THE_WRITE_BY_HAND = first_of(
    when(lambda story: story.is_write_above_save, advice("write_once")), advice("write_first")
)

SURE_AT_THE_WRITE: list[Rewrite] = [out_of_place.copy_alias, sure(out_of_place.to_new_tensor)]


def _is_argument_given_away(story: Story) -> bool:
    return out_of_place.is_handed_back(story) and aliasing.is_given_away(story)


def for_an_overwrite(by_hand: Rewrite, *, saves_first: bool = False) -> list[Rewrite]:
    """An edit that another holder of the tensor might notice comes after the advice."""
    at_write, at_save = SURE_AT_THE_WRITE, [copies.copy_at_the_save]
    return [
        when(kept_values.are_needed, out_of_place.to_new_tensor),
        when(_is_argument_given_away, out_of_place.to_new_tensor),
        when(side_effects.is_unmeant, copies.copy_the_argument),
        out_of_place.copy_supposed_copy,
        *(at_save + at_write if saves_first else at_write + at_save),
        copies.copy_the_argument,
        postponing.write_after_backward,
        when(out_of_place.is_passed_on, out_of_place.to_new_tensor),
        first_of(out_of_place.copy_entries, by_hand),
        first_of(out_of_place.to_new_tensor, out_of_place.copy_detached),
    ]


COPY_BY_HAND = first_of(when(out_of_place.is_for_others, advice("rebuild")), advice("copy_by_hand"))


def for_changed_weights(story: Story, *, can_copy: bool = True) -> list[Rewrite]:
    if story.is_by_step or story.passes_since_save:
        return [*FOR_AN_OLD_GRAPH, *OLD_GRAPH_ADVICE]
    return [
        postponing.write_after_backward,
        *([copies.copy_at_the_save] if can_copy else []),
        *FOR_AN_OLD_GRAPH,
        MOVE_THE_WRITE_BY_HAND,
    ]


def for_an_uncounted_write(story: Story, *, can_copy: bool = True) -> list[Rewrite]:
    if story.is_weight:
        return for_changed_weights(story, can_copy=can_copy)
    return for_an_overwrite(COPY_BY_HAND)
