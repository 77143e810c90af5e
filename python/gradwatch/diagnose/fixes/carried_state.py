"""Ending a graph with its turn of the loop: detach or reset the state, and restart the sum."""

import ast
from collections import deque
from collections.abc import Callable
from dataclasses import replace

from gradwatch.diagnose.evidence import starts, targets
from gradwatch.diagnose.evidence.activations import Activation
from gradwatch.diagnose.evidence.caches import are_cached
from gradwatch.diagnose.evidence.piles import are_only_summed, is_collection, is_picked_from
from gradwatch.diagnose.evidence.rounds import Holder
from gradwatch.diagnose.evidence.schedule import Weights
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.evidence.turns import Turn
from gradwatch.diagnose.evidence.values import nodes_in
from gradwatch.diagnose.fixes import detaching, retention
from gradwatch.diagnose.fixes.each_member import for_all_members
from gradwatch.diagnose.fixes.fix import Fix, offer
from gradwatch.diagnose.fixes.ranking import in_some_function
from gradwatch.diagnose.fixes.resetting import has_reset, is_unrolled, resetting, resetting_lines
from gradwatch.diagnose.fixes.restarting import is_read_for_a_record, restart
from gradwatch.diagnose.source import flow, names
from gradwatch.diagnose.source.patch import (
    Patch,
    UnsureError,
    as_kind,
    indentation_step,
    known,
    require,
)
from gradwatch.trace import graphs
from gradwatch.trace.model import Node
from gradwatch.trace.variables import Container, TensorValue
from gradwatch.wording import code, listing

_REFILLING: dict[type | None, str] = {list: "{}[:] = {}", dict: "{}.update({})"}


def _cut_off(story: Story) -> Weights:
    require(story.training.fresh_weights)
    return story.training.cut_off


def _end_graphs(turn: Turn, key: str, lines_for: Callable[[Turn, list[Holder]], list[str]]) -> Fix:
    story, training, patch = turn.story, turn.story.training, Patch()
    require(not any(map(turn.shares_a_backward, turn.holders)) and not targets.stores(turn))
    # A cache is not a state: detached, it would keep its first values for good.
    require(not are_cached(story, [old for old in training.carriers if old in training.needed]))
    require(not (turn.has_turns_within or any(map(turn.is_only_kept, turn.holders))))
    require(not any(map(starts.may_be_data, turn.holders)))
    piles = [holder for holder in turn.holders if is_collection(turn, holder)]
    states = [holder for holder in turn.holders if holder not in piles]
    require(all(map(turn.is_recurrent, states)) and not any(map(turn.has_lasting_part, states)))
    # A sum that is also read for a log keeps its value. Without its graph it adds no gradient.
    states += [pile for pile in piles if is_read_for_a_record(turn, pile)]
    piles = [pile for pile in piles if pile not in states]
    restart(patch, turn, piles)
    effect = None
    if states:
        if cut_off := _cut_off(story) - turn.passing_leaves:
            require(key == "detach_state" and cut_off <= turn.first_weights(states))
            effect = "first_value_once"
        are_sums = all(is_collection(turn, state) for state in states)
        states += turn.sources_of(states) if key == "detach_state" else []
        key = "detach_sum" if are_sums and not piles else key
        lines, end = lines_for(turn, states), turn.end(states)
        patch.insert_after(turn.activation.tree, end, lines)
        reset = [state.path for state in states] if key == "reset_state" else []
        for start in turn.start_after_other_use(reset, end):
            patch.insert_before(turn.activation.tree, start, lines)
    key = f"{key}_and_restart" if piles and states else "start_afresh" if piles else key
    if key == "detach_state" and not any(map(story.has_successor, training.carriers)):
        effect = effect or "values_go_on"  # nothing recurs, so there is no time to truncate
    if key == "detach_state" and turn.only_gathers(states):
        effect = effect or "gathered_state"
    patch = retention.drop_needless(story, patch)
    carriers = names_of(turn, states or piles)
    return offer(story, key, patch, effect=effect, carriers=carriers, sums=names_of(turn, piles))


def names_of(turn: Turn, holders: list[Holder]) -> str:
    return listing([*dict.fromkeys(code(turn.general_text(one.path)) for one in holders)])


def _detaching_lines(turn: Turn, states: list[Holder]) -> list[str]:
    by_path, step = {}, indentation_step(turn.activation.tree)
    for state in states:
        own = _detach(turn, state)
        guarded = [f"if {state.text} is not None:", *(step + line for line in own)]
        by_path[state.path] = guarded if turn.may_be_none(state) else own
    return for_all_members(turn, by_path.items())


def _detach(turn: Turn, state: Holder) -> list[str]:
    value, text = state.value, state.text
    require(turn.activation.bindings.can_assign(state.path))
    if isinstance(value, TensorValue) and _is_differentiated_for(turn, state):
        return [f"{text} = {text}.detach().requires_grad_()"]
    # What the loop only writes into may have other names, so it stays the same object.
    kind = value.kind if isinstance(value, Container) else None
    form = None if state.path in turn.access.binds else _REFILLING.get(kind)
    is_parameter = isinstance(value, TensorValue) and value.is_parameter
    if is_parameter or not (form or state.path[1:] or _is_at_home(turn, state)):
        require(isinstance(value, TensorValue) and not value.is_view)
        return [f"{text}.detach_()"]
    if form and isinstance(value, Container):  # a plain one will do to refill it
        value = replace(value, is_subclass=False)
    try:
        has_gaps = turn.is_filled_in_turns(state)
        torch = known(turn.story.name_for_torch(turn.activation.tree)) if has_gaps else None
        return [(form or "{} = {}").format(text, detaching.detached(text, value, torch=torch))]
    except UnsureError:  # its items are of several kinds
        mixed = as_kind(value, Container)
        has_fixed_keys = state.path not in turn.access.changes - turn.access.binds
        require(has_fixed_keys and mixed.kind is not tuple and len(mixed.items) == mixed.length)
        items = ((f"{text}[{key!r}]", item) for key, item in mixed.items.items() if nodes_in(item))
        return [f"{item} = {detaching.detached(item, held)}" for item, held in items]


def _is_at_home(turn: Turn, state: Holder) -> bool:
    """A new object under this name would replace the old one, and not merely hide it."""
    here = turn.activation
    return here.home is here.tree.root or state.text in here.tree.stored_by(here.home)


def _is_differentiated_for(turn: Turn, state: Holder) -> bool:
    """As the samples of a Langevin chain are."""
    calls = (e.node for one in turn.statements for e in one.events if e.is_inner_gradient)
    inputs = (given for call in calls for given in getattr(call, "args", ())[1:2])
    return any(flow.path_of(part) == state.path for given in inputs for part in ast.walk(given))


@in_some_function
def detach_state(story: Story, activation: Activation) -> Fix:
    return _end_graphs(Turn(story, activation), "detach_state", _detaching_lines)


@in_some_function
def reset_state(story: Story, activation: Activation) -> Fix:
    turn = Turn(story, activation)
    # A state that changes once in each step, such as a moving average, is there to last.
    require(all(is_unrolled(turn, holder) or has_reset(turn, holder) for holder in turn.holders))
    return _end_graphs(turn, "reset_state", resetting_lines)


@in_some_function
def reset_sequence_state(story: Story, activation: Activation) -> Fix:
    """The state starts as a plain number, or has a reset: it may well be per sequence."""
    turn = Turn(story, activation)
    for holder in turn.holders:
        require(isinstance(holder.value, TensorValue | Container) and is_unrolled(turn, holder))
        require(not resetting(turn, holder)[1].endswith("None"))
        require(not turn.is_started_by_outer_loop(holder.path))
    return _end_graphs(turn, "reset_state", resetting_lines)


def end_state_by_hand(story: Story) -> Fix:
    """Each old result has a successor in this loss that was computed from it."""
    carriers = story.training.carriers
    require(story.is_repeated and all(map(story.has_successor, carriers)))
    require(not are_only_summed(story.leading_to(carriers) - set(carriers)))
    if _cut_off(story):
        return offer(story, "reset_by_hand")
    is_one_tensor = all(_is_written_into_again(story, old) for old in carriers)
    return offer(story, "written_into_by_hand" if is_one_tensor else "detach_by_hand")


def _is_written_into_again(story: Story, old: Node) -> bool:
    """A new binding would then leave the graph on that tensor."""
    newer = (node for node in story.users.get(old, ()) if story.is_alike(old, node))
    return names.stem(old) in ("CopySlices", "IndexPut") and any(
        node.inputs[0] is old for node in newer
    )


@in_some_function
def update_in_next_step_by_hand(story: Story, activation: Activation) -> Fix:
    """The state is updated after the loss has read it, so its layers learn only a step later."""
    turn, carriers = Turn(story, activation), story.training.carriers
    new = (node for one in turn.holders for node in nodes_in(one.value) if not story.is_old(node))
    require({*carriers} <= {*graphs.reachable(new)} and not any(map(story.has_successor, carriers)))
    require(_cut_off(story))
    return offer(story, "update_in_next_step_by_hand")


@in_some_function
def store_detached_by_hand(story: Story, activation: Activation) -> Fix:
    turn = Turn(story, activation)
    require(stores := targets.stores(turn))
    return offer(story, "store_detached_by_hand", carriers=names_of(turn, stores))


@in_some_function
def refill_by_hand(story: Story, activation: Activation) -> Fix:
    """Detached, the part that was filled in before the loop would never change again."""
    turn = Turn(story, activation)
    require(any(map(turn.has_lasting_part, turn.holders)))
    return offer(story, "recompute_by_hand", carriers=names_of(turn, turn.holders))


@in_some_function
def empty_list_by_hand(story: Story, activation: Activation) -> Fix:
    """Code out of sight, such as a hook, has put this step's results beside the old ones."""
    carriers = story.training.carriers
    for path, value in activation.bindings.everything():
        held = nodes_in(value) if isinstance(value, Container) and value.kind is list else set()
        new = [node for node in held if not story.is_old(node)]
        if held >= {*carriers} and any(story.is_alike(old, n) for old in carriers for n in new):
            require(not is_picked_from(story, activation, Holder(path, value, carriers)))
            return offer(story, "start_afresh_by_hand", carriers=code("".join(path)))
    raise UnsureError


def stored_results_by_hand(story: Story) -> Fix:
    """They waited in a list, unused, while a step was taken for others."""
    carriers = set(story.training.carriers)
    require(story.is_repeated and story.is_by_step)
    require(not any(map(story.training.earlier_pass, carriers)))
    values = (value for one in story.activations for _, value in one.bindings.everything())
    lists = (one for one in values if isinstance(one, Container) and one.kind in (list, deque))
    require(any(held & carriers and held - carriers for held in map(nodes_in, lists)))
    return offer(story, "stored_results_by_hand")


@in_some_function
def restart_by_hand(story: Story, activation: Activation) -> Fix:
    turn = Turn(story, activation)
    require(all(is_collection(turn, holder) for holder in turn.holders))
    return offer(story, "start_afresh_by_hand", carriers=names_of(turn, turn.holders))
