"""Old results that a loss only compares new ones with."""

from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.evidence.training import weights_under
from gradwatch.diagnose.source import names
from gradwatch.trace import graphs
from gradwatch.trace.model import Node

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
    wanted = weights_under(live) & (training.wanted or training.reached)
    keeps_training = wanted <= training.fresh_weights
    return keeps_training and not is_derivative and all(_is_compared(story, old) for old in live)


def falls_behind(story: Story) -> bool:
    """Results from before the loop stay as they are, while it updates the weights behind them."""
    training = story.training
    since = min((run.call.time for run in story.passes_since_save), default=0)
    is_updated = any(training.is_updated(w, since) for w in weights_under(training.carriers))
    return story.is_repeated and is_updated and _are_made_once(story, training.carriers)


def _are_made_once(story: Story, nodes: list[Node]) -> bool:
    """They were made before the loop that runs this backward."""
    activation = next((one for one in story.activations if one.loops), None)
    made = (activation.statement_of(node.call) for node in nodes) if activation else ()
    return not any(s and activation and s.is_inside(activation.loops[0]) for s in made)


def _is_compared(story: Story, old: Node) -> bool:
    """Wherever it first meets new results of the weights, past any indexing or scaling."""
    training = story.training
    leaves = {node for node in training.fresh_nodes if node.leaf}
    fresh = graphs.leading_to(list(training.fresh_nodes), leaves)
    alone = story.leading_to([old]) - fresh
    meetings = [node for node in fresh if not alone.isdisjoint(node.inputs)]
    return bool(meetings) and all(names.stem(node) in _COMPARING for node in meetings)
