"""Writing into a report how it is shown, for the viewer."""

from gradwatch.diagnose.display import boxes
from gradwatch.diagnose.display.diffs import diff
from gradwatch.diagnose.display.fault import drawing
from gradwatch.diagnose.display.quotes import quotes
from gradwatch.format.types import Report


def annotate(report: Report) -> None:
    report["annotated"] = True
    for finding in report["findings"]:
        finding["drawing"] = drawing(report, finding)
        for place in finding["places"]:
            place["quotes"] = quotes(finding, place)
        for fix in finding["fixes"]:
            fix["diff"] = diff(fix)
    folded, stale = boxes.folded_leaves(report), boxes.stale_nodes(report)
    for index, node in enumerate(report["nodes"]):
        if index in folded:
            node["folded"] = True
        elif note := " ".join(boxes.notes(report, node, folded)):
            node["note"] = note
        if index in stale:
            node["stale"] = True
    for group in report["groups"]:
        if (title := boxes.title(report, group)) != group["label"]:
            group["title"] = title
