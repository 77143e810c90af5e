"""Old results that a loss only measures new ones by."""

from collections.abc import Callable
from functools import partial

from gradwatch.diagnose.evidence.schedule import Weights
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.evidence.training import weights_under
from gradwatch.diagnose.source import names
from gradwatch.trace import graphs
from gradwatch.trace.model import Call, Node

_COMPARING = {"Sub", "Div", "Mul", "MseLoss", "SmoothL1Loss", "HuberLoss"}


def is_reference(story: Story) -> bool:
    """The loss sets the old results against new ones of the same layers, as with an old policy.

    To compute them again would make the two equal, and the gradient nothing.
    """
    training = story.training
    live = [old for old in training.carriers if old in training.needed]
    behind = graphs.reachable(live)
    layers = {node.call.scope.module for node in behind if node.call and node.call.scope}
    new = (node.call for node in training.fresh_nodes)
    again = {call.scope.module for call in new if call and call.scope}
    if not (story.is_repeated and layers & again and _are_made_once(story, live)):
        return False
    is_derivative = any(node.call and node.call.op == "grad" for node in behind)
    is_compared = all(_meets_only(story, old, _compares) for old in live)
    return _keeps_training(story, live) and not is_derivative and is_compared


def is_importance(story: Story) -> bool:
    """The old results weigh how far the weights behind them have moved, as in EWC.

    Whatever computed them again would take the weights' new values for their old ones.
    """
    live = [old for old in story.training.carriers if old in story.training.needed]
    if not (live and story.is_repeated and _are_made_once(story, live)):
        return False
    return _keeps_training(story, live) and all(
        _meets_only(story, old, partial(_scales_a_distance, weights_under([old]))) for old in live
    )


def _keeps_training(story: Story, old: list[Node]) -> bool:
    training = story.training
    return weights_under(old) & (training.wanted or training.reached) <= training.fresh_weights


def _compares(node: Node) -> bool:
    return names.stem(node) in _COMPARING


def _scales_a_distance(weights: Weights, node: Node) -> bool:
    """Its other factor starts from one of the weights, less a tensor."""
    differences = (one for one in graphs.reachable([node]) if names.stem(one) == "Sub")
    of_two = (one for one in differences if one.call and _tensor_count(one.call) == 2)
    is_distance = any(source.leaf in weights for one in of_two for source in one.inputs)
    return is_distance and names.stem(node) == "Mul"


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
    """They were made before the loop that runs this backward."""
    activation = next((one for one in story.activations if one.loops), None)
    made = (activation.statement_of(node.call) for node in nodes) if activation else ()
    return not any(s and activation and s.is_inside(activation.loops[0]) for s in made)


def _meets_only(story: Story, old: Node, is_fitting: Callable[[Node], bool]) -> bool:
    """Wherever it first meets new results of the weights, past any indexing or scaling."""
    training = story.training
    leaves = {node for node in training.fresh_nodes if node.leaf}
    fresh = graphs.leading_to(list(training.fresh_nodes), leaves)
    alone = story.leading_to([old]) - fresh
    meetings = [node for node in fresh if not alone.isdisjoint(node.inputs)]
    return bool(meetings) and all(map(is_fitting, meetings))
