"""Which nodes of the graph get a box, and the words on the boxes."""

from collections.abc import Iterator

from gradwatch.format.types import Finding, GraphNode, Group, Report
from gradwatch.wording import say

LONG_MODULE = 12
"""Inside a frame, a module's name is left off its parts' names if it is longer than this."""
MOST_LEAF_NAMES = 4


def enclosing_groups(report: Report, group: int | None) -> Iterator[int]:
    """`group` and those around it, innermost first."""
    while group is not None:
        yield group
        group = report["groups"][group].get("parent")


def marked_leaves(finding: Finding) -> list[int]:
    """Of those whose gradient is lost or spoiled, the ones that get a box."""
    blamed = [write["node"] for write in finding["writes"]]
    return [leaf for leaf in finding.get("leaves", ())[:MOST_LEAF_NAMES] if leaf not in blamed]


def folded_leaves(report: Report) -> set[int]:
    """The leaves that are only named, on each op that uses them."""
    nodes = report["nodes"]
    used = {source for node in nodes for source in node.get("inputs", ())}
    roots = {root for backward in report["backwards"] for root in backward["roots"]}
    blamed = {finding["node"]["id"] for finding in report["findings"]}
    blamed.update(*(one.get("leaves", ())[:MOST_LEAF_NAMES] for one in report["findings"]))
    return {index for index in used - roots - blamed if nodes[index].get("leaf")}


def stale_nodes(report: Report) -> set[int]:
    """The nodes to flag, along with any box that holds them."""
    loud = [finding for finding in report["findings"] if not finding.get("quiet")]
    main = {node for finding in loud if (node := finding["node"]["id"]) is not None}
    return main | {other["node"] for finding in loud for other in finding["also"]}


def title(report: Report, group: Group) -> str:
    """A range such as `net.blocks.3 … net.blocks.9` names its list of modules once."""
    label = _within(report, group.get("parent"), group["label"])
    first, joint, last = label.partition(say("group.range", first="", last=""))
    module = first.rpartition(".")[0]
    is_long = len(module) > LONG_MODULE and last.startswith(f"{module}.")
    return first + joint + last.removeprefix(module) if is_long else label


def notes(report: Report, node: GraphNode, folded: set[int]) -> list[str]:
    """What stands under a node's name: its layer or its parameters, then its result."""
    leaves = (report["nodes"][source] for source in node.get("inputs", ()) if source in folded)
    names = [leaf["label"] for leaf in leaves if "label" in leaf]
    frame, module = node.get("group"), node.get("module", "")
    frames = (report["groups"][group] for group in enclosing_groups(report, frame))
    around = next((group["label"] for group in frames if group["kind"] == "module"), "")
    is_named = module == around or any(name.startswith(f"{module}.") for name in names)
    parts = [
        "" if is_named else _within(report, frame, module),
        _within(report, frame, _name_list(names)),
        say("box.result", name=node["label"]) if "label" in node else "",
        say("box.cut_inputs", count=node["cut_inputs"]) if "cut_inputs" in node else "",
    ]
    return [part for part in parts if part]


def _within(report: Report, frame: int | None, text: str) -> str:
    """`.attn.weight`, inside a frame that is titled with a long module name."""
    for index in enclosing_groups(report, frame if text else None):
        group = report["groups"][index]
        module = group["label"]
        if group["kind"] == "module" and text.startswith(f"{module}."):
            if len(module) <= LONG_MODULE:
                break
            # A bare `.2` says too little, so a numbered child keeps the name of its list.
            is_numbered = text.removeprefix(f"{module}.")[:1].isdigit()
            kept = module[max(0, module.rfind(".")) :] if is_numbered else ""
            return text.replace(f"{module}.", f"{kept}.")
    return text


def _name_list(names: list[str]) -> str:
    """`net.0.weight, .bias`: a name drops the module that it shares with the one before."""
    listed, previous = [], ""
    for name in names[:MOST_LEAF_NAMES]:
        module = name.rpartition(".")[0]
        listed.append(name.removeprefix(module) if module == previous else name)
        previous = module
    if more := len(names) - len(listed):
        return say("words.and", first=", ".join(listed), last=say("words.more", count=more))
    return ", ".join(listed)
