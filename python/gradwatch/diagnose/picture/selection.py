"""Choosing the backward passes and nodes that a report keeps, and putting them in order."""

from collections import defaultdict
from dataclasses import dataclass, field

from gradwatch.trace import graphs
from gradwatch.trace.cuts import FollowedPass
from gradwatch.trace.frames import instruction_key
from gradwatch.trace.incident import Incident
from gradwatch.trace.model import Node, RecordedPass
from gradwatch.trace.recording import Recording
from gradwatch.wording import say

MOST_NODES = 30_000
NODES_NEAR_ROOT = 40


@dataclass
class Selection:
    nodes: list[Node] = field(default_factory=list)
    whole: list[Node] = field(default_factory=list)
    """`nodes`, and among them those that a large report leaves out."""
    times: dict[Node, int] = field(default_factory=dict)
    backwards: list[RecordedPass] = field(default_factory=list)
    opening: RecordedPass | None = None
    notices: list[str] = field(default_factory=list)
    left_out: int = 0


def select(recording: Recording, incidents: list[Incident]) -> Selection:
    """`incidents` are those to draw, the main one first."""
    involved = [incident.backward for incident in incidents if incident.backward]
    # A pass that is drawn with its cut stands for the others from its line.
    redrawn = {instruction_key(one.run.call) for one in involved if isinstance(one, FollowedPass)}
    others = [one for site, one in reversed(recording.backwards.items()) if site not in redrawn]
    candidates = list(dict.fromkeys([*involved, *others]))
    selection = Selection(opening=candidates[0] if candidates else None)
    faults = [
        one.node for incident in incidents for one in (incident, *incident.also[:3]) if one.node
    ]
    roots = selection.opening.roots if selection.opening else list(recording.loose_nodes)[::-1]
    whole = graphs.reachable([*roots, *faults])
    kept = set(whole)
    if len(whole) > MOST_NODES:
        writing = {write.call for incident in incidents for write in incident.writes[:1]}
        writers = [node for node in whole if node.call in writing and node.is_result]
        near_root = whole[:NODES_NEAR_ROOT]
        kept = set(
            _nearest([*faults, *writers] or roots[:1], whole, MOST_NODES - len(near_root))
        ) | set(near_root)
        focus = say("notice.cut_finding" if faults else "notice.cut_loss")
        selection.notices.append(say("notice.cut", total=len(whole), kept=len(kept), focus=focus))
    dropped, recorded = 0, set(whole)
    for backward in candidates:
        more = set() if backward is selection.opening else set(graphs.reachable(backward.roots))
        recorded |= more
        if len(kept | more) <= MOST_NODES:
            kept |= more
        elif backward not in involved:
            dropped += 1
            continue
        selection.backwards.append(backward)
    selection.left_out = len(recorded - kept)
    if dropped:
        selection.notices.append(say("notice.cut_passes", count=dropped))
    if (drawn := selection.opening) and drawn.skipped_since:
        number = drawn.count - drawn.skipped_since
        selection.notices.append(say("notice.earlier_pass", number=number, total=drawn.count))
    selection.backwards.sort(key=lambda backward: backward.run.call.time)
    times = _times(kept.union(whole))
    selection.whole = sorted(times, key=times.__getitem__)
    selection.nodes = [node for node in selection.whole if node in kept]
    selection.times = {node: times[node] for node in selection.nodes}
    return selection


def _nearest(centres: list[Node], nodes: list[Node], most: int) -> list[Node]:
    consumers = defaultdict(list)
    for node in nodes:
        for source in node.inputs:
            if not source.leaf:  # a shared weight is no reason to call two steps neighbours
                consumers[source].append(node)
    found = dict.fromkeys(centres)
    queue = list(found)
    for node in queue:
        if len(queue) >= most:
            break
        fresh = [
            near for near in dict.fromkeys((*node.inputs, *consumers[node])) if near not in found
        ]
        found.update(dict.fromkeys(fresh))
        queue += fresh
    return queue[:most]


def _times(nodes: set[Node]) -> dict[Node, int]:
    """The time of each node's call, yet never before that of its inputs."""
    times: dict[Node, int] = {}
    by_serial = sorted(nodes, key=lambda node: node.serial)
    for node in by_serial:
        earlier = (times.get(source, 0) for source in node.inputs)
        times[node] = max(node.call.time if node.call else 0, *earlier, 0)
    for node in reversed(by_serial):
        for source in node.inputs:
            if source.leaf and source in nodes:  # it appears with its first use
                times[source] = min(times[source] or times[node], times[node])
    return times
