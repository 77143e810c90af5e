"""Old results that a loss only measures new ones by."""

import ast
from collections.abc import Hashable, Iterable

from gradwatch.diagnose.evidence import caches
from gradwatch.diagnose.evidence.piles import are_only_summed
from gradwatch.diagnose.evidence.schedule import Weights
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.evidence.training import weights_under
from gradwatch.diagnose.source import names
from gradwatch.trace import graphs
from gradwatch.trace.model import Call, Module, Node

_COMPARING = {"Sub", "Div", "Mul", "MseLoss", "SmoothL1Loss", "HuberLoss"}
_ARITHMETIC = {"Add", "Sub", "Mul", "Div"}


def is_reference(story: Story) -> bool:
    """The loss sets the old results against new ones of the same layers, as with an old policy.

    To compute them again would make the two equal, and the gradient nothing.
    """
    live = _spare_carriers(story)
    behind = graphs.reachable(live)
    if not live or any(node.call and node.call.op == "grad" for node in behind):
        return False
    fresh, meetings = story.training.fresh_nodes, _meetings(story, live).values()
    joints = [node for found in meetings for node in found]
    is_compared = {*map(names.stem, joints)} <= _COMPARING and not _is_a_blend(story, joints)
    is_mere_term = any(are_only_summed(story.leading_to([node])) for node in joints)
    return all(meetings) and (
        (is_compared and not _layers(behind).isdisjoint(_layers(fresh)))
        or ((is_compared or not is_mere_term) and not _starts(behind).isdisjoint(_starts(fresh)))
    )


def _is_a_blend(story: Story, joints: list[Node]) -> bool:
    """Products that layers follow. A learned factor, such as a temperature, is no layer."""
    later = (node for node in story.leading_to(joints) if names.stem(node) not in _ARITHMETIC)
    return {*map(names.stem, joints)} == {"Mul"} and any(map(graphs.uses_parameter, later))


def is_importance(story: Story) -> bool:
    """The old results weigh how far the weights behind them have moved, as in EWC.

    Whatever computed them again would take the weights' new values for their old ones.
    """
    meetings = _meetings(story, _spare_carriers(story))
    return bool(meetings) and all(
        found and all(_scales_a_distance(node, weights_under([old])) for node in found)
        for old, found in meetings.items()
    )


def _spare_carriers(story: Story) -> list[Node]:
    """The old results from before the loop, if the weights behind them also learn without them."""
    training = story.training
    live = [old for old in training.carriers if old in training.needed]
    wanted = weights_under(live) & (training.wanted or training.reached)
    new = (node for node in training.fresh_nodes if node not in training.to_renew)
    are_spare = wanted <= {source.leaf for node in new for source in node.inputs}
    may_serve = are_spare and story.is_repeated
    return live if may_serve and (_are_made_once(story, live) or _are_renewed(story, live)) else []


def _are_renewed(story: Story, nodes: list[Node]) -> bool:
    """Only some turns make them, from this loss's data, as with an old policy in PPO."""
    activation = next((one for one in story.activations if one.loops), None)
    made = [activation.statement_of(node.call) for node in nodes] if activation else [None]
    are_optional = all(s and isinstance(s.node, ast.If) and not s.node.orelse for s in made)
    are_apart = _starts(graphs.reachable(nodes)).isdisjoint(_starts(story.training.fresh_nodes))
    return are_optional and not are_apart and not any(map(story.has_successor, nodes))


def have_new_twins(story: Story, nodes: Iterable[Node]) -> bool:
    """Their layers have run again for this loss, so these results are meant to be old."""
    new = (node for node in story.graph if not story.is_old(node))
    return not _layers(nodes).isdisjoint(_layers(new))


def _layers(nodes: Iterable[Node]) -> set[Module]:
    return {node.call.scope.module for node in nodes if node.call and node.call.scope}


def _starts(nodes: Iterable[Node]) -> set[Hashable]:
    """Where a weight was put to data. Two graphs that share one compute the same thing."""
    return {
        (node.call.op, node.call.arguments, save.memory, save.region)
        for node in nodes
        for save in node.saves
        if node.call and not save.requires_grad and save.address in node.call.arguments
    }


def _scales_a_distance(node: Node, weights: Weights) -> bool:
    """Its other factor starts from one of the weights, less a tensor of its shape."""
    differences = (one for one in graphs.reachable([node]) if names.stem(one) == "Sub")
    of_two = (one for one in differences if one.call and _tensor_count(one.call) == 2)
    moved = (source.leaf for one in of_two for source in one.inputs if source.shape == one.shape)
    return names.stem(node) == "Mul" and not weights.isdisjoint(moved)


def falls_behind(story: Story) -> bool:
    """Results from before the loop stay as they are, while it updates the weights behind them."""
    training = story.training
    since = min((run.call.time for run in story.passes_since_save), default=0)
    is_updated = any(training.is_updated(w, since) for w in weights_under(training.carriers))
    return story.is_repeated and is_updated and _are_made_once(story, training.carriers)


def is_outdated_weight(story: Story) -> bool:
    """They fall behind, and no data went into them, as with `alpha = log_alpha.exp()`.

    Such a result stands for its weight. Cut off for good, it would never show what that learns.
    """
    behind = (node for node in graphs.reachable(story.training.carriers) if not node.leaf)
    return falls_behind(story) and all(
        node.call and _tensor_count(node.call) == len(node.inputs) for node in behind
    )


def _tensor_count(call: Call) -> int:
    return sum(map(bool, call.arguments))


def _are_made_once(story: Story, nodes: list[Node]) -> bool:
    """They were made before the loop that runs this backward, or on their first use in it."""
    if caches.are_cached(story, story.training.carriers):
        return True
    activation = next((one for one in story.activations if one.loops), None)
    made = (activation.statement_of(node.call) for node in nodes) if activation else ()
    is_in_loop = any(s and activation and s.is_inside(activation.loops[0]) for s in made)
    return not (is_in_loop or any(map(story.has_successor, nodes)))  # or in a cell that runs again


def _meetings(story: Story, carriers: list[Node]) -> dict[Node, list[Node]]:
    """Where each first meets new results of the weights, past any indexing or scaling."""
    training = story.training
    leaves = {node for node in training.fresh_nodes if node.leaf}
    fresh = graphs.leading_to(list(training.fresh_nodes), leaves)
    found = {}
    for old in carriers:
        above = story.leading_to([old])
        alone = above - fresh
        found[old] = [node for node in above & fresh if not alone.isdisjoint(node.inputs)]
    return found
