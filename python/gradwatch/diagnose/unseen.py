"""The notices for code whose inside was not watched, and for what could not be checked."""

from collections.abc import Iterable

from gradwatch.diagnose.picture.tables import short_path
from gradwatch.diagnose.source.names import Namer
from gradwatch.trace.model import COMPILED_OP, CUDA_GRAPH_OP, TRITON_OP, Call
from gradwatch.trace.recording import Recording
from gradwatch.trace.sources import Site
from gradwatch.wording import listing, say

MOST_PLACES = 3


def unseen_notices(recording: Recording, namer: Namer) -> list[str]:
    notices = []
    if any(incident.compiled for incident in recording.incidents.values()):
        notices.append(say("compiled.met_by_compiler"))
    elif calls := recording.unseen_regions.get(COMPILED_OP):
        notices.append(say("unseen.compiled", places=_places(calls.values(), namer)))
    if CUDA_GRAPH_OP in recording.unseen_regions:
        notices.append(say("unseen.cuda_graph"))
    if TRITON_OP in recording.unseen_regions:
        notices.append(say("unseen.triton"))
    return notices


def blind_spot_notices(recording: Recording, namer: Namer) -> list[str]:
    return [
        say(f"blind_spot.{key}", places=_places([call], namer))
        for key, call in recording.blind_spots.items()
    ]


def _places(calls: Iterable[Call | None], namer: Namer) -> str:
    sites = filter(None, map(namer.sites.of, calls))
    lines = list(dict.fromkeys(map(_line, sites)))[:MOST_PLACES]
    return listing(lines) or say("words.unknown_line")


def _line(site: Site) -> str:
    cell, file = site.source.cell, site.source.filename
    return say("words.line_in", line=site.line, source=cell.label if cell else short_path(file))
