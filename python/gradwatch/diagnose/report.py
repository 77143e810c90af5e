"""A recording as a whole report."""

import os
import platform
from dataclasses import replace

from gradwatch.diagnose import processes
from gradwatch.diagnose.cuts.incidents import with_cuts
from gradwatch.diagnose.display.annotate import annotate
from gradwatch.diagnose.ending import Ending
from gradwatch.diagnose.evidence.stand_ins import untrained_parameters
from gradwatch.diagnose.findings import Findings
from gradwatch.diagnose.harm import rescue_notices
from gradwatch.diagnose.picture.history import count_writes
from gradwatch.diagnose.picture.picture import Picture
from gradwatch.diagnose.picture.tables import Tables
from gradwatch.diagnose.source.names import Namer
from gradwatch.diagnose.source.outdated import outdated_notices
from gradwatch.diagnose.spoiled_weights import mention_spoiled_weights
from gradwatch.diagnose.unseen import blind_spot_notices, unseen_notices
from gradwatch.format import types as fmt
from gradwatch.trace.frames import line_key
from gradwatch.trace.incident import Incident
from gradwatch.trace.model import IncidentKind, KnownBy
from gradwatch.trace.recording import STRICT_VARIABLE, Recording, describe_fault
from gradwatch.version import __version__
from gradwatch.wording import code, languages, say

MOST_FINDINGS = 25
MOST_QUIET_FINDINGS = 5
_RANKS = {
    IncidentKind.NEXT_VERSION: 1,
    IncidentKind.SILENT: 2,
    IncidentKind.NAN: 3,
    IncidentKind.LATENT: 4,
}
"""What was raised comes first."""


def diagnose_safely(recording: Recording, ending: Ending | None = None) -> fmt.Report:
    """A fault of gradwatch's own gives a report that says so."""
    try:
        return diagnose(recording, ending)
    except Exception as error:
        if os.environ.get(STRICT_VARIABLE):
            raise
        return {
            "schema": fmt.SCHEMA_VERSION,
            "versions": _versions(recording),
            "language": languages.current(),
            "status": "incomplete",
            "headline": say("report.broken"),
            "summary": "",
            "notices": [say("notice.fault", fault=code(describe_fault(error)))],
            "findings": [],
            "sources": [],
            "sites": [],
            "stacks": [],
            "nodes": [],
            "groups": [],
            "tensors": [],
            "writes": [],
            "operations": [],
            "backwards": [],
            "steps": [],
        }


def diagnose(recording: Recording, ending: Ending | None = None) -> fmt.Report:
    tables = Tables(Namer())
    syntax = tables.namer.syntax
    found = with_cuts(recording, syntax) + untrained_parameters(recording, syntax)
    ranked = _ranked(found, recording)
    loud = [incident for incident in ranked if not incident.is_note]
    # A note that a guilty write is fine for some other graph would read as a contradiction.
    guilty = {write.call.step or write.call for incident in loud for write in incident.writes}
    notes = [
        note
        for note in ranked[len(loud) :]
        if not any((write.call.step or write.call) in guilty for write in note.writes[:1])
    ]
    incidents = loud[:MOST_FINDINGS] + notes[:MOST_QUIET_FINDINGS]
    picture = Picture(recording, incidents, tables)
    teller = Findings(recording, picture)
    findings = teller.of(incidents)
    drawn = picture.to_json()
    gaps = _gaps(recording) + blind_spot_notices(recording, tables.namer)
    notices = (
        outdated_notices(tables.namer.sites) + gaps + teller.notices + picture.selection.notices
    )
    notices = rescue_notices(recording) + notices
    notices += processes.notices(recording.unwatched_processes, bool(recording.passes))
    if left_out := len(loud) + len(notes) - len(incidents):
        notices.append(say("notice.cut_findings", count=left_out))
    notices += unseen_notices(recording, tables.namer)
    if recording.unlisted_writes:
        notices.append(say("notice.cut_writes", count=recording.unlisted_writes))
    verdict = _no_alarm(recording, drawn, bool(gaps), ending)
    verdict = _headed_by(findings[0], verdict) if loud else verdict
    if ending and not ending.is_told(verdict["headline"], findings):
        notices.insert(0, say("notice.crashed", error=ending.prose))
    report: fmt.Report = {
        "schema": fmt.SCHEMA_VERSION,
        "versions": _versions(recording),
        "language": languages.current(),
        **verdict,
        "notices": notices,
        "findings": findings,
        "sources": tables.sources,
        "sites": tables.sites,
        "stacks": tables.stacks,
        "tensors": tables.tensors,
        **drawn,
    }
    mention_spoiled_weights(report, recording, tables.namer)
    annotate(report)
    return report


def _versions(recording: Recording) -> fmt.Versions:
    return {
        "gradwatch": __version__,
        "torch": recording.torch_version,
        "python": platform.python_version(),
    }


def _ranked(incidents: list[Incident], recording: Recording) -> list[Incident]:
    """In the order to show. Once line tracing ends, repeats of a bug have only a window."""
    pinned = {
        line_key(one.save.call): one
        for one in incidents
        if one.save and one.writes and one.writes[0].known_by is KnownBy.LINE
    }
    merged = {one: one for one in incidents}
    for one in incidents:
        is_silent = one.kind is IncidentKind.SILENT and one.save
        windowed = is_silent and one.writes[0].known_by is KnownBy.WINDOW
        if windowed and one.save and (first := pinned.get(line_key(one.save.call))):
            known = merged[first]
            if known.is_note and not one.is_note:
                continue
            harm = known.harm and one.harm and known.harm.and_then(one.harm)
            most = recording.spoiled_passes[line_key(one.save.call)].count  # they may share passes
            passes = min(known.passes + one.passes, most)
            merged[first] = replace(known, count=known.count + one.count, passes=passes, harm=harm)
            del merged[one]
    return sorted(merged.values(), key=_rank)


def _rank(incident: Incident) -> tuple[bool, bool, bool, int]:
    """The first sets the status, so every alarm comes before a lost gradient."""
    is_lost = incident.kind is IncidentKind.UNREACHED
    return incident.is_note, is_lost, incident.rescued, _RANKS.get(incident.kind, 0)


def _gaps(recording: Recording) -> list[str]:
    gaps = [say("notice.fault", fault=code(fault)) for fault in recording.faults]
    if recording.after_the_fact:
        gaps.append(say("notice.after_the_fact"))
    elif recording.unwatched_nodes:
        gaps.append(say("notice.unwatched_nodes"))
    return gaps


def _headed_by(first: fmt.Finding, otherwise: fmt.Verdict) -> fmt.Verdict:
    """A lost gradient is no alarm. It takes the place of an all-clear, and of nothing else."""
    if first["kind"] != "unreached":
        status: fmt.Status = "stopped" if first["kind"] == "latent" else first["kind"]
    elif (status := otherwise["status"]) != "clean":
        return otherwise
    return {"status": status, "headline": first["headline"], "summary": first["summary"]}


def _no_alarm(
    recording: Recording, drawn: fmt.Recorded, has_gaps: bool, ending: Ending | None
) -> fmt.Verdict:
    errors = [backward.error for backward in recording.backwards.values() if backward.error]
    holes = processes.holes(recording.unwatched_processes, bool(recording.passes))
    if errors and recording.faults:
        headline = say("report.unexplained", error=code(errors[-1]))
    elif ending and not (errors and ending.is_a(errors[-1])):
        headline = say("report.crashed", error=ending.prose)
    elif errors:
        headline = say("report.other_error", error=code(errors[-1]))
    elif holes:
        headline = processes.headline(holes)
    elif has_gaps:
        headline = say("report.incomplete")
    elif excused := sum(one.excuse is not None for one in recording.incidents.values()):
        headline = say("excuse.clean", count=excused)
    elif recording.unseen_regions:
        headline = say("unseen.headline")
    elif recording.passes:
        headline = say("report.clean")
    else:
        headline = say("report.clean_forward" if drawn["nodes"] else "report.clean_empty")
    counts = {
        "nodes": sum(not node.get("leaf") for node in drawn["nodes"]),
        "saves": sum(len(node.get("saved", ())) for node in drawn["nodes"]),
        "writes": count_writes(recording.operations.values()),
        "passes": recording.passes,
    }
    summary = " · ".join(say(f"words.{name}", count=n) for name, n in counts.items() if n)
    status: fmt.Status = "incomplete" if errors or has_gaps or holes or ending else "clean"
    verdict: fmt.Verdict = {"status": status, "headline": headline, "summary": summary}
    if status == "clean" and recording.unseen_regions:
        verdict["caution"] = True
    return verdict
