"""Whether a holder is a sum or a list in which the terms of a loss pile up, and so no state."""

import ast
import math
from collections.abc import Iterable

from gradwatch.diagnose.evidence.activations import Activation
from gradwatch.diagnose.evidence.rounds import Holder
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.evidence.turns import Turn
from gradwatch.diagnose.evidence.values import members, nodes_in
from gradwatch.diagnose.source import flow, names
from gradwatch.diagnose.source.syntax import called_name, last_name
from gradwatch.trace import graphs
from gradwatch.trace.model import Node
from gradwatch.trace.variables import Container, TensorValue

_SUMMING = {"Add", "Sub", "Rsub", "Neg", "Mul", "Div", "Sum", "Mean", "Stack", "Cat"}
_SUMMING |= {"Unsqueeze", "Squeeze", "View", "Clone", "ToCopy"}
_PICKING = {"Slice", "Select", "Index", "IndexSelect", "Gather"}


def are_only_summed(nodes: Iterable[Node]) -> bool:
    return all(names.stem(node) in _SUMMING for node in nodes)


def is_collection(turn: Turn, holder: Holder) -> bool:
    """Terms of the loss pile up in it: no new result is computed from the old ones."""
    story = turn.story
    above = story.leading_to(holder.carriers) - set(graphs.reachable(holder.carriers))
    if joints := joints_of(turn, holder):
        above -= joints
        items = {item for joint in joints for item in joint.inputs} - joints
        is_list = not any(names.stem(node) in _PICKING for node in above)
    else:
        items = nodes_in(holder.value)
        is_grown = turn.is_grown(holder.path)
        is_list = is_grown and not is_picked_from(story, turn.activation, holder)
    new = [node for node in items if not story.is_old(node)]
    is_rollout = is_list and _is_a_rollout(turn, new, above, joints)
    mixing = [node for node in above if not (is_rollout and _only_scores(turn, node))]
    if not are_only_summed(mixing) or _is_a_yardstick(turn, holder, above):
        return False
    return bool(new) and (is_list or _is_added_to(turn, holder))


def has_items(turn: Turn, pile: Holder) -> bool:
    """It keeps each term by itself, where a sum or a dict of sums does not."""
    is_list = isinstance(pile.value, Container) and not nodes_in(pile.value).isdisjoint(
        pile.carriers
    )
    return is_list or bool(turn.appended_to(pile.path) or joints_of(turn, pile))


def joints_of(turn: Turn, holder: Holder) -> set[Node]:
    """The calls of `cat` that have grown its tensor from nothing, as a list is grown."""
    head = holder.value.node if isinstance(holder.value, TensorValue) else None
    if head is None or names.stem(head) != "Cat":
        return set()
    found = {node for node in graphs.reachable([head]) if turn.story.is_alike(node, head)}
    items = (item for joint in found for item in joint.inputs if item not in found)
    sizes = [math.prod(node.shape or ()) for node in (head, *items)]
    return found if sizes[0] == sum(sizes[1:]) and found >= {*holder.carriers} else set()


def _is_a_rollout(turn: Turn, new: list[Node], above: set[Node], joints: set[Node]) -> bool:
    """No new item comes from an old one, and a lone one is used only as the old ones are."""
    story = turn.story
    routes = {tuple(story.route(node.call)) for node in above}
    uses = (tuple(story.route(node.call)) for node in story.leading_to(new) - {*new} - joints)
    return above.isdisjoint(new) and (len(new) > 1 or routes.issuperset(uses))


def _only_scores(turn: Turn, node: Node) -> bool:
    """It brings in no weight and no query, as a layer or a search in a memory would."""
    kind = names.stem(node)
    is_search = kind in ("Mm", "Bmm") and len(node.inputs) > 1
    is_closed = turn.story.training.doomed.issuperset(node.inputs) and not is_search
    return is_closed or kind.endswith("Loss")


def _is_a_yardstick(turn: Turn, holder: Holder, above: set[Node]) -> bool:
    """The loss sets it against its own newest term, as in `loss / running_mean`.

    Started afresh it would equal that term, and the gradient would be nothing.
    """
    story, within = turn.story, set(graphs.reachable(nodes_in(holder.value)))
    terms = {node for node in within - above if not (node.leaf or story.is_old(node))}
    return any(
        names.stem(node) in ("Sub", "Mul", "Div")
        and not terms.isdisjoint(node.inputs)
        # A loop that takes each term in turn runs one expression many times.
        and not any(story.is_same_route(node.call, other.call) for other in above - {node})
        for node in above - within
    )


def _is_added_to(turn: Turn, holder: Holder) -> bool:
    nodes = nodes_in(holder.value)
    sums = (node for node in graphs.reachable(nodes) if names.stem(node) in ("Add", "Sub"))
    is_direct = any(old in node.inputs for node in sums for old in holder.carriers)
    return is_direct and all(node.shape in ((), (1,)) for node in nodes)


def is_picked_from(story: Story, activation: Activation, holder: Holder) -> bool:
    """The loss takes only some of its items, or may, as from a replay buffer."""
    # Of several lists that grow side by side, this loss may have one to itself.
    inner = (nodes_in(item) for _, item in members(holder.value) if isinstance(item, Container))
    own = [
        nodes
        for nodes in inner
        if len({*map(story.is_old, nodes)}) == 2 and nodes & {*holder.carriers}
    ]
    held = set[Node]().union(*own) or nodes_in(holder.value)
    terms = {one for one in held if any(story.is_alike(one, old) for old in holder.carriers)}
    calls = (call for one in activation.feeding_running for _, call in one.calls())
    draws = (call for call in calls if called_name(call).startswith(("rand", "sample", "choice")))
    drawn_from = {last_name(part) for call in draws for part in ast.walk(call)}
    used = terms & story.training.running
    is_whole = used == terms or _is_cut_short(used, terms - used)
    return not is_whole or flow.name_of(holder.path) in drawn_from


def _is_cut_short(used: set[Node], left_out: set[Node]) -> bool:
    """`zip` stops before the newest items if only the list beside this one is emptied."""
    early, late = ([node.call.time for node in part if node.call] for part in (used, left_out))
    return min(len(early), len(late)) > 1 and max(early) < min(late)
