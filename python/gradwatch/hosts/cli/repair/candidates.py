"""What the search reads from a report: its alarms, and the edits offered for the first."""

from pathlib import Path
from typing import NamedTuple

from gradwatch.hosts.cli.repair.draft import Draft, Edit
from gradwatch.report import Report


class Candidate(NamedTuple):
    title: str
    effect: str
    keeps_result: bool
    edits: list[Edit]


def candidates(report: Report) -> list[Candidate]:
    """Best first. Advice with no edit cannot be tried.

    An edit that ranks below advice is a doubtful one, so it is held to keeping the result.
    """
    paths, labels = _paths(report), [source["label"] for source in report.to_dict()["sources"]]
    found, is_doubtful = [], False
    for fix in report.alarms[0].fixes:
        edits = [Edit(paths[e.source], labels[e.source], e.line, e.old, e.new) for e in fix.edits]
        if edits:
            found.append(Candidate(fix.title, fix.effect, fix.keeps_result or is_doubtful, edits))
        is_doubtful |= not edits
    return found


def identities(report: Report, draft: Draft) -> list[object]:
    """What each alarm is known by, however the edits have moved or reworded its lines."""
    paths = _paths(report)
    found: list[object] = []
    for alarm in report.alarms:
        sites = (place.site for place in alarm.places if place.site)
        lines = [(paths[s.source], draft.origin(paths[s.source], s.line)) for s in sites]
        found.append((alarm.kind, alarm.node.name, alarm.saved.get("slot"), lines))
    return found


def _paths(report: Report) -> list[Path | None]:
    """Installed code has none."""
    sources = report.to_dict()["sources"]
    return [Path(source["path"]).resolve() if source.get("path") else None for source in sources]
