"""The notices for code whose inside was not watched."""

from gradwatch.diagnose.picture.tables import short_path
from gradwatch.diagnose.source.names import Namer
from gradwatch.trace.model import COMPILED_OP, CUDA_GRAPH_OP, TRITON_OP
from gradwatch.trace.recording import Recording
from gradwatch.trace.sources import Site
from gradwatch.wording import listing, say

MOST_PLACES = 3


def unseen_notices(recording: Recording, namer: Namer) -> list[str]:
    notices = []
    if any(incident.compiled for incident in recording.incidents.values()):
        notices.append(say("compiled.met_by_compiler"))
    elif calls := recording.unseen_regions.get(COMPILED_OP):
        sites = filter(None, map(namer.sites.of, calls.values()))
        places = listing(list(dict.fromkeys(map(_line, sites)))[:MOST_PLACES])
        notices.append(say("unseen.compiled", places=places or say("words.unknown_line")))
    if CUDA_GRAPH_OP in recording.unseen_regions:
        notices.append(say("unseen.cuda_graph"))
    if TRITON_OP in recording.unseen_regions:
        notices.append(say("unseen.triton"))
    return notices


def _line(site: Site) -> str:
    cell, file = site.source.cell, site.source.filename
    return say("words.line_in", line=site.line, source=cell.label if cell else short_path(file))
