"""A recording as a whole report."""

import os
import platform
from dataclasses import replace

from gradwatch import __version__
from gradwatch.diagnose.causes import RELATED
from gradwatch.diagnose.findings import finding, offer_all_at_once
from gradwatch.diagnose.picture.history import is_housekeeping
from gradwatch.diagnose.picture.picture import Picture
from gradwatch.diagnose.picture.tables import Tables
from gradwatch.diagnose.source.names import Namer
from gradwatch.format.types import SCHEMA_VERSION, Json
from gradwatch.trace.frames import line_key
from gradwatch.trace.model import Incident, Sight, Trouble
from gradwatch.trace.recording import STRICT_VARIABLE, Recording, describe_fault
from gradwatch.wording import code, say

MOST_FINDINGS = 25
MOST_QUIET_FINDINGS = 5
_RANKS = {Trouble.NEXT_VERSION: 1, Trouble.SILENT: 2, Trouble.LATENT: 3}
"""What was raised comes first."""
_TABLES = (
    "findings",
    "sources",
    "sites",
    "stacks",
    "nodes",
    "groups",
    "tensors",
    "writes",
    "operations",
    "backwards",
    "steps",
)


def diagnose_safely(recording: Recording) -> Json:
    """A fault of gradwatch's own gives a report that says so."""
    try:
        return diagnose(recording)
    except Exception as error:
        if os.environ.get(STRICT_VARIABLE):
            raise
        notice = say("notice.fault", fault=code(describe_fault(error)))
        top = {"status": "incomplete", "headline": say("report.broken"), "summary": ""}
        return {**_header(recording), **top, "notices": [notice], **{name: [] for name in _TABLES}}


def diagnose(recording: Recording) -> Json:
    ranked = _ranked(list(recording.incidents.values()))
    loud = [incident for incident in ranked if incident.trouble is not Trouble.LATENT]
    # A note that a guilty write is fine for some other graph would read as a contradiction.
    guilty = {write.call.step or write.call for incident in loud for write in incident.writes}
    notes = [
        n for n in ranked[len(loud) :] if (n.writes[0].call.step or n.writes[0].call) not in guilty
    ]
    incidents = loud[:MOST_FINDINGS] + notes[:MOST_QUIET_FINDINGS]
    tables = Tables(Namer())
    picture = Picture(recording, incidents, tables)
    findings = [finding(incident, picture, recording) for incident in incidents]
    offer_all_at_once(findings, incidents, tables)
    drawn = picture.to_json()
    gaps = _gaps(recording)
    notices = gaps + picture.selection.notices
    if left_out := len(loud) + len(notes) - len(incidents):
        notices.append(say("notice.cut_findings", count=left_out))
    if recording.unlisted_writes:
        notices.append(say("notice.cut_writes", count=recording.unlisted_writes))
    top = _alarm(incidents[0], findings[0]) if loud else _all_clear(recording, drawn, bool(gaps))
    return {
        **_header(recording),
        **top,
        "notices": notices,
        "findings": findings,
        "sources": tables.sources,
        "sites": tables.sites,
        "stacks": tables.stacks,
        "tensors": tables.tensors,
        **drawn,
    }


def _header(recording: Recording) -> Json:
    versions = {
        "gradwatch": __version__,
        "torch": recording.torch_version,
        "python": platform.python_version(),
    }
    return {"schema": SCHEMA_VERSION, "versions": versions}


def _ranked(incidents: list[Incident]) -> list[Incident]:
    """In the order to show. Once line tracing ends, repeats of a bug have only a window."""
    pinned = {
        line_key(one.save.call): one
        for one in incidents
        if one.save and one.writes and one.writes[0].sight is Sight.LINE
    }
    merged = {one: one for one in incidents}
    for one in incidents:
        windowed = one.trouble is Trouble.SILENT and one.writes[0].sight is Sight.WINDOW
        if windowed and one.save and (first := pinned.get(line_key(one.save.call))):
            known = merged[first]
            merged[first] = replace(
                known, count=known.count + one.count, passes=known.passes + one.passes
            )
            del merged[one]
    return sorted(merged.values(), key=lambda one: _RANKS.get(one.trouble, 0))


def _gaps(recording: Recording) -> list[str]:
    gaps = [say("notice.fault", fault=code(fault)) for fault in recording.faults]
    if recording.after_the_fact:
        gaps.append(say("notice.after_the_fact"))
    elif recording.unwatched_nodes:
        gaps.append(say("notice.unwatched_nodes"))
    return gaps + ([say("notice.paused")] if recording.paused else [])


def _alarm(incident: Incident, first: Json) -> Json:
    stopped = incident.trouble is Trouble.STOPPED
    status = "stopped" if stopped else "related" if incident.trouble in RELATED else first["kind"]
    return {"status": status, "headline": first["headline"], "summary": first["summary"]}


def _all_clear(recording: Recording, drawn: Json, has_gaps: bool) -> Json:
    errors = [backward.error for backward in recording.backwards.values() if backward.error]
    if errors and recording.faults:
        headline = say("report.unexplained", error=code(errors[-1]))
    elif errors:
        headline = say("report.other_error", error=code(errors[-1]))
    elif has_gaps:
        headline = say("report.incomplete")
    elif recording.passes:
        headline = say("report.clean")
    else:
        headline = say("report.clean_forward" if drawn["nodes"] else "report.clean_empty")
    told = (op for op in recording.operations.values() if not is_housekeeping(op))
    counts = {
        "nodes": sum(not node.get("leaf") for node in drawn["nodes"]),
        "saves": sum(len(node.get("saved", ())) for node in drawn["nodes"]),
        "writes": sum(op.count - op.shared for op in told),
        "passes": recording.passes,
    }
    summary = " · ".join(say(f"words.{name}", count=n) for name, n in counts.items() if n)
    status = "incomplete" if errors or has_gaps else "clean"
    return {"status": status, "headline": headline, "summary": summary}
