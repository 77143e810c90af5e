"""Results that are stored with their graph, for later predictions to be measured by."""

import math

from gradwatch.diagnose.evidence.piles import are_only_summed
from gradwatch.diagnose.evidence.rounds import Holder
from gradwatch.diagnose.evidence.turns import Turn
from gradwatch.diagnose.evidence.values import nodes_in
from gradwatch.diagnose.source import names
from gradwatch.trace import graphs
from gradwatch.trace.model import Node
from gradwatch.trace.variables import Container

_COMPARING = {"Sub", "MseLoss", "SmoothL1Loss", "HuberLoss"}


def stores(turn: Turn) -> list[Holder]:
    return [holder for holder in turn.holders if _holds_targets(turn, holder)]


def _holds_targets(turn: Turn, holder: Holder) -> bool:
    """As in a replay buffer: the same weights predict a value anew for each item of the list.

    In a rollout that is never emptied, the items are the predictions, and few values are new.
    """
    story = turn.story
    if not (isinstance(holder.value, Container) and turn.appended_to(holder.path)):
        return False
    items = nodes_in(holder.value)
    items = {node for node in story.graph if any(story.is_alike(node, one) for one in items)}
    above = story.leading_to(items)
    meetings = [node for node in above - items if not above.issuperset(node.inputs)]
    others = [source for node in meetings for source in node.inputs if source not in above]
    weights = {node for node in graphs.reachable(others) if node.leaf}
    return (
        all(names.stem(node) in _COMPARING for node in meetings)
        # A difference that is merely added up is a bonus, as for entropy, and no comparison.
        and not any(are_only_summed(story.leading_to([node])) for node in meetings)
        and not weights.isdisjoint(graphs.reachable(items))
        and _size(_last_layers(others)) >= _size(items)
    )


def _last_layers(ends: list[Node]) -> set[Node]:
    def has_weight(node: Node) -> bool:
        return any(source.leaf for source in node.inputs)

    after = graphs.reachable(ends, lambda node: not has_weight(node))
    return {*filter(has_weight, (*ends, *(one for node in after for one in node.inputs)))}


def _size(nodes: set[Node]) -> int:
    return sum(math.prod(node.shape or ()) for node in nodes)
