"""A finding's part of the graph: the stale node, its tensor and the writers."""

import re
from itertools import takewhile
from typing import Literal

from gradwatch.diagnose.display.boxes import enclosing_groups, marked_leaves
from gradwatch.format.types import Drawing, Finding, FindingWrite, Report, present
from gradwatch.wording import say

MOST_LATER_WRITERS = 3
LONG_NAME = 24


def drawing(report: Report, finding: Finding) -> Drawing:
    captions, saver, tensor = finding["captions"], finding["node"]["id"], finding["tensor"]
    drawn: Drawing = {
        "backward": _backward(report, finding),
        "open": [],
        "nodes": [],
        "arrows": [],
    }
    if saver is not None:
        drawn["nodes"].append({"node": saver, "role": "saved", **present(note=captions["node"])})
    for leaf in marked_leaves(finding):
        note = f"{_name_end(report['nodes'][leaf].get('label', ''))} · {captions['node']}"
        drawn["nodes"].append({"node": leaf, "role": "saved", "note": note.lstrip(" ·")})
    if tensor is not None:
        name = _name_end(report["tensors"][tensor]["name"])
        drawn["tensor"] = {"id": tensor, "title": name, "note": captions["tensor"]}
        if saver is not None:
            drawn["arrows"].append(
                {"kind": "saves", "start": saver, "end": "tensor", "label": captions["saves"]}
            )
    if finding["writes"]:
        _add_writers(drawn, report, finding)
    homes = (report["nodes"][marked["node"]].get("group") for marked in drawn["nodes"])
    drawn["open"] = sorted({group for home in homes for group in enclosing_groups(report, home)})
    return drawn


def _add_writers(drawn: Drawing, report: Report, finding: Finding) -> None:
    captions, saver = finding["captions"], finding["node"]["id"]
    written: int | Literal["tensor"] | None = "tensor" if "tensor" in drawn else saver

    def add_arrow(writer: int | Literal["writer"], label: str) -> None:
        if written is not None:
            drawn["arrows"].append(
                {"kind": "writes", "start": writer, "end": written, "label": label}
            )

    first, *later = finding["writes"]
    note = captions["writer_detail"]
    # A node that overwrites what it saved plays two parts, and gets a box for each.
    if first["node"] is None or first["node"] == saver:
        operation = _operation(report, finding)
        drawn["writer"] = {"title": captions["writer"], "note": note, **present(id=operation)}
        add_arrow("writer", _first_label(finding))
    else:
        drawn["nodes"].append({"node": first["node"], "role": "write", **present(note=note)})
        add_arrow(first["node"], _first_label(finding))
    for write in later[:MOST_LATER_WRITERS]:
        node = write["node"]
        if node is not None and all(node != marked["node"] for marked in drawn["nodes"]):
            drawn["nodes"].append({"node": node, "role": "later-write"})
            add_arrow(node, _versions(write))


def _first_label(finding: Finding) -> str:
    """The finding's caption spans all its writes, and not all of them are this one's."""
    writes = finding["writes"]
    first, *later = writes
    # One with a node of its own also gets an arrow of its own.
    site, nodes = first["site"], (None, first["node"])
    own = [first, *takewhile(lambda one: one["site"] == site and one["node"] in nodes, later)]
    before, after = own[0]["before"], own[-1]["after"]
    if len(own) == len(writes) or before == after:
        return finding["captions"]["writes"]
    return say("caption.writes", before=before, after=after)


def _backward(report: Report, finding: Finding) -> int | None:
    is_main = finding is report["findings"][0] and not finding.get("quiet")
    return report.get("opening_backward") if is_main else finding["backward"]["id"]


def _operation(report: Report, finding: Finding) -> int | None:
    steps = [place.get("step") for place in finding["places"] if place["role"] == "write"]
    writes = (write for write in report["writes"] if write["tensor"] == finding["tensor"])
    return next((write["operation"] for write in writes if write["step"] in steps), None)


def _versions(write: FindingWrite) -> str:
    before, after = write["before"], write["after"]
    if before is None or after is None:
        return ""
    return say(
        "box.same_version" if before == after else "box.versions", before=before, after=after
    )


def _name_end(name: str) -> str:
    """As many of a dotted name's last parts as fit."""
    dot = name.find(".", len(name) - LONG_NAME)
    is_expression = re.search(r"[ (\[]", name)
    return name if len(name) <= LONG_NAME or dot < 0 or is_expression else f"…{name[dot + 1 :]}"
