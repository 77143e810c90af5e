"""Two losses on one graph that are each meant for one optimizer, though a step would take both."""

from gradwatch.diagnose.evidence import recounts, schedule
from gradwatch.diagnose.evidence.schedule import Act, Weights
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.evidence.training import Training, weights_under
from gradwatch.trace import graphs
from gradwatch.trace.model import Call, Node


def is_judged_by(training: Training, stepped: Weights) -> bool:
    """This loss goes through weights that the earlier one trained, and is not for them itself."""
    wanted = training.wanted
    return bool(wanted and wanted.isdisjoint(stepped) and stepped & training.reached)


def owners(story: Story) -> tuple[Weights, Weights] | None:
    """The weights that the earlier and the failing loss are for, if both steps come after both."""
    two, training = recounts.adding_up(story), story.training
    stepped = [*dict.fromkeys(step.weights for step in training.steps if step.weights)]
    if not two or schedule.of_kind(two.between, Act.STEP) or len(stepped) != 2:
        return None
    first, second = training.graph_of(two.first), story.graph
    for judge, other in (stepped, stepped[::-1]):
        if _are_opposed(first, second, judge, other):
            return judge, other
        if _are_opposed(second, first, judge, other):
            return other, judge
    return None


def _are_opposed(own: list[Node], others: list[Node], judge: Weights, other: Weights) -> bool:
    """Only its own loss gives the judge plain data. The other one is scored or weighed by it."""
    if not _is_on_data(own, judge) or weights_under(others).isdisjoint(other):
        return False
    if weights_under(own).isdisjoint(other):
        return any(_weighs_a_policy(node, judge) for node in others)
    return not (weights_under(others).isdisjoint(judge) or _is_on_data(others, judge))


def _is_on_data(graph: list[Node], weights: Weights) -> bool:
    """Some layer with these weights is given an input that has no graph."""
    calls = ((node, node.call) for node in graph if node.is_result)
    layers = (node for node, call in calls if call and call.scope and _has_constant(node, call))
    own = (node for node in layers if weights.intersection(graphs.leaves_used_by(node)))
    return any(weights_under([node]) <= weights for node in own)


def _has_constant(node: Node, call: Call) -> bool:
    """Labels do not count, since a conditional judge looks them up for both losses."""
    return call.op != "embedding" and sum(map(bool, call.arguments)) > len(node.inputs)


def _weighs_a_policy(node: Node, critic: Weights) -> bool:
    """A log-probability times an advantage."""
    factors = node.inputs if node.name.startswith("MulBackward") else []
    others = [one for one in factors if not graphs.is_log_probability(one)]
    return len(factors) == 2 and len(others) == 1 and bool(weights_under(others) & critic)
