"""A report's graph for Graphviz, folded as the viewer opens it and with the fault marked."""

import html
from collections import defaultdict
from collections.abc import Sequence

import graphviz

from gradwatch.diagnose.display import boxes
from gradwatch.diagnose.display.fault import drawing
from gradwatch.format.types import Drawing, Place, Report
from gradwatch.render.folding import Box, fold
from gradwatch.render.language import in_its_language
from gradwatch.render.palette import BLUE, BLUE_TINT, GREY, PLACE_COLOURS, RED, RED_TINT
from gradwatch.render.prose import plain, printable
from gradwatch.wording import say, shorten

FONT = "Helvetica,Arial,sans-serif"
_INK, _LINE, _FOLDED_FILL, _OPEN_FILL = "#1f2328", "#9aa3ae", "#eceff4", "#f8f9fb"
_MAX_LABEL_LENGTH = 48


@in_its_language
def to_graphviz(report: Report) -> graphviz.Digraph:
    """The first finding is drawn in full; boxes that hold other stale tensors are flagged."""
    return _Sheet(report).draw()


class _Sheet:
    def __init__(self, report: Report) -> None:
        self._report = report
        finding = next((one for one in report["findings"] if not one.get("quiet")), None)
        self._places = finding["places"] if finding else []
        self._fault = drawing(report, finding) if finding else None
        self._marked = {one["node"]: one for one in self._fault["nodes"]} if self._fault else {}
        self._saver = finding["node"]["id"] if finding else None
        self._graph = graph = fold(report, self._fault)
        self._flagged = {graph.box_of.get(node) for node in boxes.stale_nodes(report)}
        self._boxes_in: dict[int | None, list[Box]] = defaultdict(list)
        self._groups_in: dict[int | None, dict[int, None]] = defaultdict(dict)
        for box, parent in graph.parent_of.items():
            self._boxes_in[parent].append(box)
            for group in boxes.enclosing_groups(report, parent):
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
            self._writes(dot, self._fault)
        elif not self._graph.parent_of:
            dot.node("empty", say("drawing.empty"), shape="plaintext", fontcolor=GREY)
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
            title = _escape(boxes.title(self._report, self._report["groups"][inner]))
            with dot.subgraph(name=f"cluster_{inner}") as cluster:
                cluster.attr(label=f"<{title} >", labeljust="l", fontcolor=GREY, fontsize="10")
                cluster.attr(style="rounded,filled", color="#d8dde3", fillcolor=_OPEN_FILL)
                self._fill(cluster, inner)

    def _folded_group(self, dot: graphviz.Digraph, box: Box) -> None:
        group = self._report["groups"][box.row]
        title = boxes.title(self._report, group)
        label = _label(title, [group["detail"]], flagged=box in self._flagged)
        dot.node(_name(box), label, fillcolor=_FOLDED_FILL)

    def _node(self, dot: graphviz.Digraph, box: Box) -> None:
        node = self._report["nodes"][box.row]
        notes = boxes.notes(self._report, node, self._graph.leaves)
        if (marked := self._marked.get(box.row)) is None:
            dot.node(_name(box), _label(node["name"], notes, flagged=box in self._flagged))
            return
        is_saver = marked["role"] == "saved"
        places = (
            self._places_of("saved", "backward") if is_saver else self._places_of(marked["role"])
        )
        colour, fill = (BLUE, BLUE_TINT) if is_saver else (RED, RED_TINT)
        label = _label(node["name"], [marked["note"]] if "note" in marked else notes, places=places)
        dot.node(_name(box), label, color=colour, fillcolor=fill, penwidth="2")

    def _places_of(self, *roles: str) -> list[Place]:
        return [place for place in self._places if place["role"] in roles]

    def _tensor(self, dot: graphviz.Digraph, fault: Drawing) -> None:
        if tensor := fault.get("tensor"):
            with dot.subgraph(graph_attr={"rank": "same"}) as row:
                if self._saver is not None:
                    row.node(_end(self._saver))
                label = _label(tensor["title"], [tensor["note"]], places=[])
                row.node("tensor", label, color=RED, penwidth="1.5")

    def _writes(self, dot: graphviz.Digraph, fault: Drawing) -> None:
        if writer := fault.get("writer"):
            label = _label(writer["title"], [writer["note"]], places=self._places_of("write"))
            style = "rounded,filled,dashed"
            dot.node("writer", label, color=RED, fillcolor=RED_TINT, penwidth="2", style=style)
        for arrow in fault["arrows"]:
            start, end = _end(arrow["start"]), _end(arrow["end"])
            if arrow["kind"] == "saves":
                dot.edge(start, end, style="dashed", **_arrow(arrow["label"], BLUE))
            else:  # drawn backwards, so that the writer is placed below what came before it
                dot.edge(end, start, dir="back", weight="0", **_arrow(arrow["label"], RED))


def _end(end: int | str) -> str:
    return end if isinstance(end, str) else _name(Box("nodes", end))


def _name(box: Box) -> str:
    return f"{box.table[0]}{box.row}"


def _escape(text: str) -> str:
    """`text` for an HTML-like label, where Graphviz would expand sequences such as `\\N`."""
    text = shorten(printable(" ".join(text.split())), _MAX_LABEL_LENGTH)
    return html.escape(text).replace("\\", "\\\\")


def _arrow(caption: str, colour: str) -> dict[str, str]:
    label = f"< {_escape(plain(caption))} >"
    return {"label": label, "color": colour, "fontcolor": colour, "penwidth": "1.6"}


def _label(
    title: str,
    details: list[str],
    *,
    places: Sequence[Place] | None = None,
    flagged: bool = False,
) -> str:
    """A title over its details. Part of the fault, it has numbered `places` and a bold title."""
    heading = _escape(title) or " "
    rows = [heading if places is None else f"<b>{heading}</b>"]
    rows += [_small(plain(detail), GREY) for detail in details if plain(detail).strip()]
    if flagged:
        rows.append(_small(say("drawing.holds_finding"), RED))
    badges = "".join(
        f'<td rowspan="{len(rows)}"><table border="0" cellspacing="1" cellpadding="0" '
        'fixedsize="true" width="21" height="21"><tr>'
        f'<td bgcolor="{PLACE_COLOURS[place["role"]]}" width="19" height="19">'
        f'<font color="white"><b>{place["number"]}</b></font></td></tr></table></td>'
        for place in places or ()
    )
    cells = [f"{badges}<td>{rows[0]}</td>", *(f"<td>{row}</td>" for row in rows[1:])]
    body = "".join(f"<tr>{cell}</tr>" for cell in cells)
    return f'<<table border="0" cellspacing="0" cellpadding="1">{body}</table>>'


def _small(text: str, colour: str) -> str:
    return f'<font point-size="9" color="{colour}">{_escape(text)}</font>'
