"""Two losses on one graph that are each meant for one optimizer, though a step would take both."""

from gradwatch.diagnose.evidence import recounts, schedule
from gradwatch.diagnose.evidence.schedule import Act, Event, Weights
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.evidence.training import Training, weights_under
from gradwatch.trace import graphs
from gradwatch.trace.model import Node


def is_judged_by(training: Training, earlier: Event, stepped: Weights) -> bool:
    """The earlier loss has trained a discriminator, which this one only goes through."""
    wanted = training.wanted
    goes_through = wanted and wanted.isdisjoint(stepped) and stepped & training.reached
    return bool(goes_through) and _discriminates(training.graph_of(earlier), stepped)


def owners(story: Story) -> tuple[Weights, Weights] | None:
    """The weights that the earlier and the failing loss are for, if both steps come after both."""
    two, training = recounts.adding_up(story), story.training
    stepped = [*dict.fromkeys(step.weights for step in training.steps if step.weights)]
    if not two or schedule.of_kind(two.between, Act.STEP) or len(stepped) != 2:
        return None
    first, second = training.graph_of(two.first), story.graph
    are_all_stepped = weights_under([*first, *second]) <= stepped[0] | stepped[1]
    if recounts.with_a_term(story) or not are_all_stepped:
        return None
    for judge, other in (stepped, stepped[::-1]):
        if _are_opposed(first, second, judge, other):
            return judge, other
        if _are_opposed(second, first, judge, other):
            return other, judge
    return None


def _are_opposed(own: list[Node], others: list[Node], judge: Weights, other: Weights) -> bool:
    """`own` is the graph of the judge's loss. The other loss is scored or weighed by the judge."""
    reached = weights_under(others)
    if not (reached & judge and reached & other):
        return False
    if weights_under(own) <= judge:
        errors = {node for node in own if node.name.startswith(("SubBackward", "RsubBackward"))}
        return any(_weighs_a_policy(node, errors, judge) for node in others)
    return _discriminates(own, judge) and not _discriminates(others, judge)


def _discriminates(graph: list[Node], weights: Weights) -> bool:
    """These weights alone give samples one score each. A custom Function may reverse gradients."""
    if any(node.call and node.call.op.endswith(".apply") for node in graph):
        return False
    layers = (node for node in graph if node.is_result and node.call and node.call.scope)
    scores = (node for node in layers if node.shape and node.shape[1:2] == (1,))
    last = (node for node in scores if weights.intersection(graphs.leaves_used_by(node)))
    return any(weights_under([node]) <= weights for node in last)


def _weighs_a_policy(node: Node, errors: set[Node], critic: Weights) -> bool:
    """A log-probability times an advantage, which is made from one of the critic's errors."""
    if not (node.name.startswith("MulBackward") and len(node.inputs) == 2):
        return False
    advantage, policy = sorted(node.inputs, key=graphs.is_log_probability)
    # A trunk that they share is meant to learn from both.
    are_apart = weights_under([advantage]) <= critic and critic.isdisjoint(weights_under([policy]))
    has_error = not errors.isdisjoint(graphs.reachable([advantage]))
    return graphs.is_log_probability(policy) and are_apart and has_error
