"""Walks over recorded graphs. None recurses, since a graph can be thousands of nodes deep."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable

from gradwatch.trace.model import Call, Memory, Node

_LOGARITHMS = ("log", "log_softmax")
_ARRANGING = {"sum", "neg", "stack", "cat", "gather", "getitem", "squeeze", "unsqueeze", "view"}


def reachable(roots: Iterable[Node], within: Callable[[Node], bool] | None = None) -> list[Node]:
    """All nodes under the roots, nearest first. With `within`, it goes through no other nodes."""
    found = list(dict.fromkeys(filter(within, roots)))
    seen = set(found)
    for node in found:
        for source in node.inputs:
            if source not in seen and (within is None or within(source)):
                seen.add(source)
                found.append(source)
    return found


def made_by(call: Call, results: Iterable[Node]) -> list[Node]:
    """A call's own nodes, found from those of its results."""
    return reachable(results, lambda node: node.call is call)


def leaves_used_by(node: Node) -> list[Memory]:
    """Directly, or through a node of the same call, such as the transpose in a linear layer."""
    inner = (source for one in node.inputs if one.call is node.call for source in one.inputs)
    return [one.leaf for one in (*node.inputs, *inner) if one.leaf]


def uses_parameter(node: Node) -> bool:
    return any(leaf.parameter for leaf in leaves_used_by(node))


def leading_to(nodes: list[Node], targets: set[Node]) -> set[Node]:
    """Those of `nodes` from which a gradient flows into a target."""
    leading: set[Node] = set()
    for node in sorted(nodes, key=lambda node: node.serial):
        if any(source in targets or source in leading for source in node.inputs):
            leading.add(node)
    return leading


def engine_order(nodes: list[Node]) -> list[Node]:
    """The order in which PyTorch's engine runs these nodes on one device."""
    members = set(nodes)
    waiting = Counter(source for node in nodes for source in node.inputs)
    ready = [(-node.priority, node.serial, node) for node in nodes if not waiting[node]]
    heapq.heapify(ready)
    order = []
    while ready:
        node = heapq.heappop(ready)[2]
        order.append(node)
        for source in node.inputs:
            waiting[source] -= 1
            if not waiting[source] and source in members:
                heapq.heappush(ready, (-source.priority, source.serial, source))
    return order


def is_log_probability(node: Node) -> bool:
    """Or made of such by the ops that only pick, join or total them."""
    while call := node.call:
        op = call.op.strip("_")
        if op in _LOGARITHMS or any(code.co_name == "log_prob" for code, _ in call.frames):
            return True
        if op not in _ARRANGING or not node.inputs:
            break
        node = node.inputs[0]
    return False
