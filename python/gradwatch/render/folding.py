"""The graph as it opens: closed groups as one box each, and leaves folded into their op."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from gradwatch.format.types import Json


class Box(NamedTuple):
    """A node or a closed group, by its row in the report."""

    table: Literal["nodes", "groups"]
    row: int


@dataclass
class FoldedGraph:
    box_of: dict[int, Box] = field(default_factory=dict)
    """The box that stands for each node. A folded leaf has none."""
    parent_of: dict[Box, int | None] = field(default_factory=dict)
    """Every box, with the open group around it."""
    leaves_of: dict[int, list[int]] = field(default_factory=dict)
    edges: list[tuple[Box, Box]] = field(default_factory=list)


def fold(report: Json, focus: list[int]) -> FoldedGraph:
    """Fold the opening backward pass's graph, with each node of `focus` in a box of its own."""
    nodes, groups = report["nodes"], report["groups"]
    opened = {index for index, group in enumerate(groups) if group.get("open")}
    for index in focus:
        opened.update(enclosing_groups(report, nodes[index].get("group")))
    drawn = _drawn_nodes(report, focus)
    used = {source for index in drawn for source in nodes[index].get("inputs", [])}
    graph = FoldedGraph()
    for index in drawn:
        if nodes[index].get("leaf") and index in used and index not in focus:
            continue
        box, parent = Box("nodes", index), None
        for group in reversed(list(enclosing_groups(report, nodes[index].get("group")))):
            if group not in opened:
                box = Box("groups", group)
                break
            parent = group
        graph.box_of[index] = box
        graph.parent_of[box] = parent
    edges: dict[tuple[Box, Box], None] = {}
    for index, box in graph.box_of.items():
        for source in dict.fromkeys(nodes[index].get("inputs", [])):
            if source not in graph.box_of:
                graph.leaves_of.setdefault(index, []).append(source)
            elif graph.box_of[source] != box:
                edges[graph.box_of[source], box] = None
    graph.edges = list(edges)
    return graph


def enclosing_groups(report: Json, group: int | None) -> Iterator[int]:
    """`group` and those around it, innermost first."""
    while group is not None:
        yield group
        group = report["groups"][group].get("parent")


def _drawn_nodes(report: Json, focus: list[int]) -> Iterable[int]:
    nodes = report["nodes"]
    if "opening_backward" not in report:
        return range(len(nodes))
    pending = [*report["backwards"][report["opening_backward"]]["roots"], *focus]
    reached = set()
    while pending:
        if (index := pending.pop()) not in reached:
            reached.add(index)
            pending += nodes[index].get("inputs", [])
    return sorted(reached)
