"""Handing incidents to the watches."""

import sys
from collections.abc import Iterable

from gradwatch.errors import StaleWriteError
from gradwatch.record import watches
from gradwatch.record.calls import log
from gradwatch.record.saves import graph, live, variables
from gradwatch.record.saves.live import LiveSave
from gradwatch.record.torch import nodes
from gradwatch.trace.incident import Incident
from gradwatch.trace.model import IncidentKind, KeptAs, KnownBy
from gradwatch.trace.recording import Recording, story_lines
from gradwatch.wording import say

MOST_LATENT = 2000


def report(incident: Incident) -> bool:
    """Returns whether it is an alarm. `--keep-going` stops at a wrong gradient that it let by."""
    audience = watches.audience()
    told = {one: incident if len(audience) == 1 else incident.copy() for one in audience}
    for recording, own in told.items():
        own.writes = recording.excuses.to_blame(own)
        own.excuse = recording.excuses.of(own)
    frames = incident.frames
    if any(recording.is_news(own) for recording, own in told.items()):
        # The incidents of one pass share one description.
        known = (one for recording in audience for one in recording.incidents.values())
        shared = (one.frames for one in known if one.backward is incident.backward is not None)
        frames = next(filter(None, shared), frames)
        refused = incident.save if incident.refused else None
        frames = frames or variables.describe_stack(sys._getframe(), refused)
    for recording, own in told.items():
        own.frames = frames
        recording.add_incident(own)
    alarmed = [recording for recording, own in told.items() if not own.is_note]
    is_wrong = incident.kind is IncidentKind.SILENT and not incident.rescued
    if is_wrong and any(recording.options.keep_going for recording in alarmed):
        raise StaleWriteError(say("rescue.refused"))
    return bool(alarmed)


def stop_at_write(saves: Iterable[LiveSave]) -> None:
    """Raise if `--break` is on and a call has just spoiled one of these saves."""
    stopping = [recording for recording in watches.audience() if recording.options.break_on_write]
    last_hits = ((one, one.save.hits[-1]) for one in saves if stopping)
    spoiled = _still_held(
        one
        for one, hit in last_hits
        if hit.write.known_by is KnownBy.CALL
        and (hit.bumped or (hit.changed and not stopping[-1].excuses.ignores(hit.write)))
    )
    if spoiled:
        draw_live_graphs(stopping[-1])
        for one in spoiled:
            report(one.incident(IncidentKind.STOPPED))
        raise StaleWriteError(stopping[-1].stop_message())


def add_latent(recording: Recording) -> None:
    """Note the stale tensors that this watch made, and that no backward has asked for."""
    reported = {one.save for first in recording.incidents.values() for one in (first, *first.also)}
    lines_reported = {lines for _, lines in recording.incidents}
    fresh = {}
    for one in live.touched.newest(MOST_LATENT):
        if one.save not in reported and (incident := one.incident(IncidentKind.LATENT)).writes:
            is_new = incident.writes[0].call.time > recording.started
            if is_new and story_lines(incident) not in lines_reported:
                fresh[one] = incident
    for one in _still_held(fresh):
        recording.add_incident(fresh[one])


def draw_live_graphs(recording: Recording) -> None:
    """For the picture of a watch in which no backward ran."""
    if not recording.passes:
        graph.search(log.here.log)
        recording.loose_nodes.extend(graph.record(graph.live_roots(recording.started)))


def _still_held(saves: Iterable[LiveSave]) -> list[LiveSave]:
    """Those that PyTorch checks and that a backward could still come to, with their graphs."""
    checked = [one for one in dict.fromkeys(saves) if one.save.kept_as is KeptAs.CHECKED]
    found = graph.find(one.node for one in checked)
    held = {node: real for node, real in found.items() if not nodes.is_freed(real)}
    graph.record(list(held.values()))
    return [one for one in checked if one.node in held]
