"""The graph as it opens, with each closed group as one box."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from gradwatch.diagnose.display.boxes import enclosing_groups, folded_leaves
from gradwatch.format.types import Drawing, Report


class Box(NamedTuple):
    """A node or a closed group, by its row in the report."""

    table: Literal["nodes", "groups"]
    row: int


@dataclass
class FoldedGraph:
    leaves: set[int]
    """The leaves that are folded into their ops."""
    box_of: dict[int, Box] = field(default_factory=dict)
    """The box that stands for each other node."""
    parent_of: dict[Box, int | None] = field(default_factory=dict)
    """Every box, with the open group around it."""
    edges: list[tuple[Box, Box]] = field(default_factory=list)


def fold(report: Report, fault: Drawing | None) -> FoldedGraph:
    nodes, graph = report["nodes"], FoldedGraph(folded_leaves(report))
    if fault:
        opened = set(fault["open"])
        drawn = {*_graph_of(report, fault["backward"]), *(one["node"] for one in fault["nodes"])}
    else:
        opened = {index for index, group in enumerate(report["groups"]) if group.get("open")}
        drawn = set(_graph_of(report, report.get("opening_backward")))
    for index in sorted(drawn - graph.leaves):
        box, parent = Box("nodes", index), None
        for group in reversed(list(enclosing_groups(report, nodes[index].get("group")))):
            if group not in opened:
                box = Box("groups", group)
                break
            parent = group
        graph.box_of[index] = box
        graph.parent_of[box] = parent
    edges = (
        (graph.box_of[source], box)
        for index, box in graph.box_of.items()
        for source in nodes[index].get("inputs", ())
        if graph.box_of.get(source, box) != box
    )
    graph.edges = list(dict.fromkeys(edges))
    return graph


def _graph_of(report: Report, backward: int | None) -> Iterable[int]:
    nodes = report["nodes"]
    if backward is None:
        return range(len(nodes))
    pending = list(report["backwards"][backward]["roots"])
    reached = set()
    while pending:
        if (index := pending.pop()) not in reached:
            reached.add(index)
            pending += nodes[index].get("inputs", [])
    return reached
