"""A report's graph for Graphviz, folded as the viewer opens it and with the fault marked."""

import html
from collections import defaultdict
from collections.abc import Sequence

import graphviz

from gradwatch.format.types import Json
from gradwatch.render import labels, story
from gradwatch.render.folding import Box, enclosing_groups, fold
from gradwatch.render.palette import BLUE, BLUE_TINT, GREY, PLACE_COLOURS, RED, RED_TINT
from gradwatch.render.prose import plain, printable

FONT = "Helvetica,Arial,sans-serif"
_INK, _LINE, _FOLDED_FILL, _OPEN_FILL = "#1f2328", "#9aa3ae", "#eceff4", "#f8f9fb"
_MAX_LABEL_LENGTH = 48
_MAX_LEAF_NAMES = 3
_TENSOR, _OUTSIDE_WRITER = "tensor", "writer"


def to_graphviz(report: Json) -> graphviz.Digraph:
    """The first finding is drawn in full; boxes that hold other stale tensors are flagged."""
    return _Drawing(report).draw()


class _Drawing:
    def __init__(self, report: Json) -> None:
        self._report = report
        shown = story.select_findings(report).full
        self._fault: Json | None = shown[0] if shown else None
        self._saver: int | None = shown[0]["node"]["id"] if shown else None
        self._write: Json | None = next(iter(shown[0]["writes"]), None) if shown else None
        self._writer: int | None = self._write["node"] if self._write else None
        self._graph = fold(report, [i for i in (self._saver, self._writer) if i is not None])
        stale = [finding["node"]["id"] for finding in shown[1:]]
        stale += [other["node"] for finding in shown for other in finding["also"]]
        self._flagged = {self._graph.box_of[i] for i in stale if i in self._graph.box_of}
        self._boxes_in: dict[int | None, list[Box]] = defaultdict(list)
        self._groups_in: dict[int | None, dict[int, None]] = defaultdict(dict)
        for box, parent in self._graph.parent_of.items():
            self._boxes_in[parent].append(box)
            for group in enclosing_groups(report, parent):
                self._groups_in[report["groups"][group].get("parent")][group] = None

    def draw(self) -> graphviz.Digraph:
        font = {"fontname": FONT, "fontsize": "11"}
        dot = graphviz.Digraph(
            "gradwatch",
            graph_attr=font | {"bgcolor": "white", "pad": "0.15", "ranksep": "0.25"},
            node_attr=font
            | {"shape": "box", "style": "rounded,filled", "fillcolor": "white", "color": _LINE}
            | {"fontcolor": _INK, "margin": "0.1,0.06", "height": "0.35", "width": "1.6"},
            edge_attr=font | {"color": _LINE, "arrowsize": "0.7"},
        )
        self._fill(dot, None)
        for source, target in self._graph.edges:
            dot.edge(_name(source), _name(target))
        if self._fault:
            self._outside_writer(dot, self._fault["captions"])
            self._connect_fault(dot, self._fault["captions"])
        elif not self._graph.parent_of:
            dot.node("empty", labels.NO_GRAPH, shape="plaintext", fontcolor=GREY)
        return dot

    def _fill(self, dot: graphviz.Digraph, group: int | None) -> None:
        for box in self._boxes_in[group]:
            if box.table == "groups":
                self._folded_group(dot, box)
            else:
                self._node(dot, box)
        # Beside the node that saved it, so that the story stays in one place.
        home = None if self._saver is None else self._graph.parent_of[Box("nodes", self._saver)]
        if self._fault and group == home:
            self._tensor(dot, self._fault)
        for inner in self._groups_in[group]:
            title = _escape(self._report["groups"][inner]["label"])
            with dot.subgraph(name=f"cluster_{inner}") as cluster:
                cluster.attr(label=f"<{title} >", labeljust="l", fontcolor=GREY, fontsize="10")
                cluster.attr(style="rounded,filled", color="#d8dde3", fillcolor=_OPEN_FILL)
                self._fill(cluster, inner)

    def _folded_group(self, dot: graphviz.Digraph, box: Box) -> None:
        group = self._report["groups"][box.row]
        label = _label(group["label"], [group["detail"]], flagged=box in self._flagged)
        dot.node(_name(box), label, fillcolor=_FOLDED_FILL)

    def _node(self, dot: graphviz.Digraph, box: Box) -> None:
        node = self._report["nodes"][box.row]
        details = [node.get("label", ""), self._leaf_names(box.row)]
        if cut := node.get("cut_inputs"):
            details.append(labels.CUT_INPUTS.format(count=cut))
        if self._fault and box.row in (self._saver, self._writer):
            captions, roles = self._fault["captions"], []
            details = details[1:]
            if box.row == self._writer:
                roles.append("write")
                details.insert(0, captions["writer_detail"])
            if box.row == self._saver:
                roles += ["saved", "backward"]
                details.insert(0, captions["node"])
            colour, fill = (BLUE, BLUE_TINT) if box.row == self._saver else (RED, RED_TINT)
            label = _label(node["name"], details, numbers=self._numbers(*roles))
            dot.node(_name(box), label, color=colour, fillcolor=fill, penwidth="2")
        else:
            dot.node(_name(box), _label(node["name"], details, flagged=box in self._flagged))

    def _leaf_names(self, index: int) -> str:
        leaves = (self._report["nodes"][leaf] for leaf in self._graph.leaves_of.get(index, []))
        # The frame around the box already names the module.
        frame = self._graph.parent_of[Box("nodes", index)]
        module = "" if frame is None else f"{self._report['groups'][frame]['label']}."
        names = [leaf["label"].removeprefix(module) for leaf in leaves if leaf.get("label")]
        listed, more = ", ".join(names[:_MAX_LEAF_NAMES]), len(names) - _MAX_LEAF_NAMES
        if more > 0:
            listed = labels.MORE_NAMES.format(names=listed, count=more)
        return labels.USES_LEAVES.format(names=listed) if names else ""

    def _numbers(self, *roles: str) -> list[int]:
        places = self._fault["places"] if self._fault else []
        return sorted({place["number"] for place in places if place["role"] in roles})

    def _tensor(self, dot: graphviz.Digraph, fault: Json) -> None:
        captions = fault["captions"]
        if fault["tensor"] is not None:
            name = self._report["tensors"][fault["tensor"]]["name"]
            with dot.subgraph(graph_attr={"rank": "same"}) as row:
                if self._saver is not None:
                    row.node(_name(Box("nodes", self._saver)))
                label = _label(name, [captions["tensor"]], numbers=[])
                row.node(_TENSOR, label, color=RED, penwidth="1.5")

    def _outside_writer(self, dot: graphviz.Digraph, captions: Json) -> None:
        if self._write and self._writer is None:
            label = _label(
                captions["writer"], [captions["writer_detail"]], numbers=self._numbers("write")
            )
            style = "rounded,filled,dashed"
            dot.node(
                _OUTSIDE_WRITER, label, color=RED, fillcolor=RED_TINT, penwidth="2", style=style
            )

    def _connect_fault(self, dot: graphviz.Digraph, captions: Json) -> None:
        saver = None if self._saver is None else _name(Box("nodes", self._saver))
        has_tensor = self._fault is not None and self._fault["tensor"] is not None
        if saver and has_tensor:
            dot.edge(saver, _TENSOR, style="dashed", **_arrow(captions["saves"], BLUE))
        writer = _OUTSIDE_WRITER if self._writer is None else _name(Box("nodes", self._writer))
        written = _TENSOR if has_tensor else saver
        if self._write and written:
            # Drawn backwards, so that the writer is placed below what came before it.
            dot.edge(written, writer, dir="back", weight="0", **_arrow(captions["writes"], RED))


def _name(box: Box) -> str:
    return f"{box.table[0]}{box.row}"


def _escape(text: str) -> str:
    """`text` for an HTML-like label, where Graphviz would expand sequences such as `\\N`."""
    text = story.shorten(printable(" ".join(text.split())), _MAX_LABEL_LENGTH)
    return html.escape(text).replace("\\", "\\\\")


def _arrow(caption: str, colour: str) -> dict[str, str]:
    label = f"< {_escape(plain(caption))} >"
    return {"label": label, "color": colour, "fontcolor": colour, "penwidth": "1.6"}


def _label(
    title: str, details: list[str], *, numbers: Sequence[int] | None = None, flagged: bool = False
) -> str:
    """A title over its details. Part of the fault, it has `numbers` and a bold title."""
    heading = _escape(title) or " "
    rows = [heading if numbers is None else f"<b>{heading}</b>"]
    rows += [_small(plain(detail), GREY) for detail in details if plain(detail).strip()]
    if flagged:
        rows.append(_small(labels.HOLDS_FINDING, RED))
    badges = "".join(
        f'<td rowspan="{len(rows)}"><table border="0" cellspacing="1" cellpadding="0" '
        'fixedsize="true" width="21" height="21"><tr>'
        f'<td bgcolor="{PLACE_COLOURS[number]}" width="19" height="19">'
        f'<font color="white"><b>{number}</b></font></td></tr></table></td>'
        for number in numbers or ()
    )
    cells = [f"{badges}<td>{rows[0]}</td>", *(f"<td>{row}</td>" for row in rows[1:])]
    body = "".join(f"<tr>{cell}</tr>" for cell in cells)
    return f'<<table border="0" cellspacing="0" cellpadding="1">{body}</table>>'


def _small(text: str, colour: str) -> str:
    return f'<font point-size="9" color="{colour}">{_escape(text)}</font>'
