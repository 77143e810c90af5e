"""Choosing the cut to blame for an error, or for each weight that got no gradient."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from gradwatch.diagnose.cuts import claims, reached
from gradwatch.diagnose.cuts.crossings import Crossing, Crossings
from gradwatch.diagnose.cuts.redrawing import Redrawn, number_among_its_line
from gradwatch.diagnose.cuts.twins import is_needed_elsewhere, place_of
from gradwatch.diagnose.source.refusals import renews_an_attribute
from gradwatch.diagnose.source.syntax import Syntax
from gradwatch.trace.cuts import FollowedPass, Gap, GapKind, Starved, attached, key_of
from gradwatch.trace.frames import line_key
from gradwatch.trace.incident import Incident
from gradwatch.trace.model import Call, IncidentKind, Memory, Node
from gradwatch.trace.recording import Recording
from gradwatch.trace.variables import FrameVariables, Instance, Role, values_in

_ONLY_DETACH = (GapKind.DETACH, GapKind.DATA)
_CANNOT_BE_UNDONE = (GapKind.CHOICE, GapKind.NUMBER, GapKind.ARRAY)


@dataclass(slots=True, eq=False)
class CutIncident(Incident):
    """Its `node` is the box of the cut, or with no cut that of the tensor which is at fault."""

    crossing: Crossing | None = None
    cut: Gap | None = None
    stranded: list[Node] = field(default_factory=list)
    """As they are drawn, nearest to the cut first."""
    rivals: list[Crossing] = field(default_factory=list)
    """Other cuts that may be the mistake."""
    beside: list[Crossing] = field(default_factory=list)
    """Other cuts on its line, each before some of the stranded weights."""
    is_needed_elsewhere: bool = False
    is_own_loss: bool = False
    other_step: Call | None = None
    """That of the weights which this loss trains, if the stranded ones step apart from it."""
    strands_all: bool = True
    """No weight behind the cut learns by another way."""
    starved: Starved | None = None
    cleared_by: Call | None = None
    are_unstepped: bool = False
    """The stranded weights get gradients, and the optimizer holds others."""
    has_other_passes: bool = False
    """Another line runs backward too, and its gradients may be meant to stay or to be cleared."""
    gradients: list[Call | None] = field(default_factory=list)
    """The calls whose gradients went into the loss as plain values."""
    stepped: list[Crossing] = field(default_factory=list)
    """The cuts that may be updates of a leaf."""


def with_cuts(recording: Recording, syntax: Syntax) -> list[Incident]:
    """The recording's incidents, those of lost gradients worked out."""
    incidents = [
        _of_error(one, one.backward, syntax) if isinstance(one.backward, FollowedPass) else one
        for one in recording.incidents.values()
    ]
    incidents = [one for one in incidents if not _is_unexplained(one)]
    told: set[Hashable] = set()
    for starved in recording.starved:
        incidents += _of_starved(starved, told, syntax)
        for followed, flat, weights in reached.behind_flat_nodes(starved):
            if not told.issuperset(keys := [*map(key_of, weights)]):
                told.update(keys)
                incidents.append(_of_flat_node(starved, followed, flat, weights))
    for starved, backward, weights in reached.cleared(recording):
        incident = CutIncident(IncidentKind.UNREACHED, backward=backward, starved=starved)
        incident.stranded, incident.cleared_by = weights, starved.cleared_by[key_of(weights[0])]
        incident.has_other_passes = len(recording.backwards) > 1
        incidents.append(incident)
    for starved, backward, weights in reached.in_place_of_the_stepped(recording, told):
        incident = CutIncident(IncidentKind.UNREACHED, backward=backward, starved=starved)
        incident.stranded, incident.are_unstepped = weights, True
        incidents.append(incident)
    incidents = _once_each(incidents, syntax)
    for drawn in (one.backward for one in incidents if isinstance(one.backward, FollowedPass)):
        number_among_its_line(drawn, recording)
    return incidents


def _once_each(incidents: list[Incident], syntax: Syntax) -> list[Incident]:
    """Each model of a sweep loses its gradients by the same lines."""
    found: dict[Hashable, Incident] = {}
    for one in incidents:
        key: Hashable = one
        if isinstance(one, CutIncident) and one.starved and one.node and one.node.call:
            route = syntax.sites.user_stack(one.node.call)
            shapes = (weight.shape for weight in one.stranded)
            key = line_key(one.starved.step), one.node.name, *route, *shapes
        found.setdefault(key, one)
    return [*found.values()]


def _is_unexplained(one: Incident) -> bool:
    """With no cut before it, a `.grad` that is None may just have been cleared."""
    return isinstance(one, CutIncident) and one.kind is IncidentKind.NO_GRADIENT and not one.cut


def _of_error(error: Incident, followed: FollowedPass, syntax: Syntax) -> CutIncident:
    in_pass = Crossings(followed.roots, syntax)
    crossings = in_pass.all
    missing: list[Node] = []
    gradients = [one.head.call for one in crossings if one.head.kind is GapKind.GRADIENT]
    stepped: list[Crossing] = []
    if error.kind is IncidentKind.NO_GRAPH:
        trained = _weights_in_optimizers(error.frames)
        leading = {one for one in crossings if _may_lead_to(trained, one, crossings, followed)}
        found = _last_cuts(crossings, followed, leading)
        at_leaves = (one for one in found if one.is_at_a_leaf)
        # Where a gradient is all that lies before the trained weights, it is meant to train them.
        plain = (one for one in found if one.head.kind is GapKind.GRADIENT)
        is_residual = not leading.isdisjoint(plain)
        may_descend = gradients and not is_residual
        stepped = [
            one for one in at_leaves if may_descend or _is_update(one, followed, trained, syntax)
        ]
        found.sort(key=lambda one: one not in stepped)
        stranded = found[0].leaves if found else []
        asked_for = set(map(key_of, followed.wanted))
        stranded = [leaf for leaf in stranded if key_of(leaf) in asked_for] or stranded
        if found and found[0].head.kind is GapKind.GRADIENTS_OFF:  # a teacher may run there too
            stranded = [leaf for leaf in stranded if leaf.leaf in trained] or stranded
    else:
        on_graph = set(map(key_of, attached(followed.roots)))
        missing = [node for node in followed.wanted if key_of(node) not in on_graph]
        keys = set(map(key_of, missing))
        found = [one for one in _by_blame(crossings) if keys & set(map(key_of, one.behind))]
        stranded = [node for node in found[0].behind if key_of(node) in keys] if found else []
    incident = _incident(error.kind, followed, found[:1], stranded, [] if found else missing[:1])
    if found:
        line = line_key(found[0].members[0].call)
        rivals = (one for one in found[1:] if not _only_serves(line, one))
        incident.rivals = _at_other_places((found[0], *rivals), syntax)
        incident.is_needed_elsewhere = is_needed_elsewhere(
            found[0], {followed: in_pass}, syntax.sites
        )
    incident.gradients, incident.stepped = gradients, stepped
    incident.message, incident.count, incident.frames = error.message, error.count, error.frames
    incident.refused = error.refused
    return incident


def _only_serves(line: Hashable, cut: Crossing) -> bool:
    """A frozen layer, a mask or an index on the line of the cut that is blamed."""
    is_meant = cut.is_choice or cut.head.kind is GapKind.FROZEN
    return is_meant and line_key(cut.members[0].call) == line


def _at_other_places(cuts: Iterable[Crossing], syntax: Syntax) -> list[Crossing]:
    """One for each expression but that of the first."""
    by_place: dict[Hashable, Crossing] = {}
    for one in cuts:
        by_place.setdefault(place_of(one, syntax.sites), one)
    return [*by_place.values()][1:]


def _may_lead_to(
    trained: set[Memory], one: Crossing, crossings: list[Crossing], followed: FollowedPass
) -> bool:
    """The graph behind a `.grad` is gone. Beside a cut leaf, or in a loop, it serves an update."""
    if one.head.kind is GapKind.GRADIENT and not one.sources:
        updates = {line_key(other.head.call) for other in crossings if other.is_at_a_leaf}
        return bool(trained) and not (followed.turns or line_key(one.head.call) in updates)
    return not trained.isdisjoint(node.leaf for node in one.leaves)


def _is_update(one: Crossing, followed: FollowedPass, trained: set[Memory], syntax: Syntax) -> bool:
    """At an optimizer's weight, it lasts or was not in the way in the last turn."""
    made = one.members[0].call
    is_new = made and any(run.call.time < made.time for run in followed.turns)
    return bool(is_new or _lasts(one, followed, syntax)) and one.leaves[0].leaf in trained


def _lasts(one: Crossing, followed: FollowedPass, syntax: Syntax) -> bool:
    """Its result serves more than one turn."""
    made = one.members[0].call
    is_old = made and any(made.time < run.call.time for run in followed.turns)
    found = syntax.of(made)
    return bool(is_old or (found and renews_an_attribute(found[0], found[0].statement(found[1]))))


def _last_cuts(
    crossings: list[Crossing], followed: FollowedPass, leading: set[Crossing]
) -> list[Crossing]:
    """First those before weights that this line reached when it last ran, or that are trained."""
    before = set(map(key_of, attached(followed.previous.roots if followed.previous else ())))

    def rank(one: Crossing) -> tuple[bool, bool, bool]:
        return before.isdisjoint(map(key_of, one.leaves)), one not in leading, not one.sources

    return sorted((one for one in crossings if one.is_last), key=rank)


def _of_starved(starved: Starved, told: set[Hashable], syntax: Syntax) -> Iterator[CutIncident]:
    # A weight that some backward did reach has lost its gradient in another way.
    on_graphs = attached(root for followed in starved.passes for root in followed.roots)
    left = starved.weights - told - set(map(key_of, on_graphs))
    passes = {one: Crossings(one.roots, syntax) for one in starved.passes if left}
    suspects = {one: _suspects(one, passes[one], starved) for one in _settled([*passes])}
    claimed = {
        one: claims.other_step(one, starved, _judges(passes[one], cuts, left))
        for one, cuts in suspects.items()
    }
    for followed in sorted(claimed, key=lambda one: bool(claimed[one])):
        by_line: dict[Hashable, tuple[list[Crossing], list[Node]]] = {}
        seen: set[Node] = set()
        for crossing in suspects[followed] if left else ():
            own = [node for node in attached(crossing.sources, seen) if key_of(node) in left]
            keys = set(map(key_of, own))
            left -= keys
            told |= keys
            if not keys <= starved.copies:  # or else it is a target network
                crossings, weights = by_line.setdefault(
                    line_key(first_before(crossing, own).call), ([], [])
                )
                crossings.append(crossing)
                weights += own
        step = claimed[followed]
        others = [cut for one in claimed if step or not claimed[one] for cut in suspects[one]]
        for crossings, weights in by_line.values():
            incident = _incident(IncidentKind.UNREACHED, followed, crossings, weights, [])
            behind = attached(source for one in crossings for source in one.sources)
            incident.strands_all = all(key_of(one) in starved.weights for one in behind if one.leaf)
            incident.starved = starved
            at_leaves = (one for one in crossings if one.is_at_a_leaf)
            incident.stepped = [one for one in at_leaves if _lasts(one, followed, syntax)]
            incident.beside = _at_other_places(crossings, syntax)
            blamed = [crossings[0], *incident.beside]
            incident.rivals = _rivals(blamed, weights, others, syntax)
            incident.is_needed_elsewhere = any(
                is_needed_elsewhere(one, passes, syntax.sites) for one in blamed
            )
            incident.other_step, incident.is_own_loss = step, claims.is_own(followed, starved)
            yield incident


def _judges(crossings: Crossings, cuts: list[Crossing], weights: set[Hashable]) -> bool:
    first = next((one for one in cuts if not weights.isdisjoint(map(key_of, one.leaves))), None)
    return bool(first and crossings.has_peers(first))


def _suspects(followed: FollowedPass, crossings: Crossings, starved: Starved) -> list[Crossing]:
    """Of cuts that go into one call, a statistic is more likely meant than all the values are."""
    places: dict[object, int] = {}
    for index, one in enumerate(crossings.all):
        meeting = next(iter(one.rejoined), None) if one.is_last else one
        places[one] = places.setdefault(meeting, index)
    cuts = sorted(crossings.all, key=lambda one: (places[one], -one.width))
    suspects = [one for one in _by_blame(cuts) if not _initialises(one, followed)]
    others_learn = len(starved.weights) < starved.trainable
    suspects = [one for one in suspects if not (others_learn and crossings.is_set_aside(one))]
    unmeant = [one for one in suspects if not one.is_target]
    # Nobody steps an optimizer that holds nothing but a teacher.
    return unmeant or (suspects if claims.is_own(followed, starved) else [])


def _rivals(
    blamed: list[Crossing], weights: list[Node], cuts: list[Crossing], syntax: Syntax
) -> list[Crossing]:
    keys, seen = set(map(key_of, weights)), set[Node]()
    places = {place_of(one, syntax.sites) for one in blamed}
    others = (one for one in cuts if place_of(one, syntax.sites) not in places)
    ways = (one for one in others if one.is_last and not one.is_choice)
    before = (one for one in ways if keys & set(map(key_of, attached(one.sources, seen))))
    return _at_other_places((blamed[0], *before), syntax)


def _of_flat_node(
    starved: Starved, followed: FollowedPass, flat: Node, weights: list[Node]
) -> CutIncident:
    drawn = Redrawn(followed, [], [])
    incident = CutIncident(IncidentKind.UNREACHED, drawn[flat], backward=drawn.backward)
    incident.stranded, incident.starved = (
        list(dict.fromkeys(drawn[one] for one in weights)),
        starved,
    )
    return incident


def _initialises(crossing: Crossing, followed: FollowedPass) -> bool:
    """It gave a weight values that have lasted since this backward's last turn."""
    way = (crossing.head, *crossing.above)
    gaps = (gap for gap in way if isinstance(gap, Gap) and gap.kind is GapKind.WEIGHT)
    settings = [gap.call.time for gap in gaps if gap.call]
    # Where a weight is renewed from itself, each of those writes is to blame.
    which = max if crossing.into_weight else min
    return bool(settings) and any(run.call.time > which(settings) for run in followed.turns)


def _settled(passes: list[FollowedPass]) -> list[FollowedPass]:
    """Without the first, if its line ran again. A weight that only it used has been replaced."""
    first = min(passes, key=lambda one: one.run.call.time, default=None)
    others = [one for one in passes if one is not first]
    is_repeated = first and line_key(first.run.call) in {line_key(one.run.call) for one in others}
    return others if is_repeated else passes


def _incident(
    kind: IncidentKind,
    followed: FollowedPass,
    crossings: list[Crossing],
    stranded: list[Node],
    aside: list[Node],
) -> CutIncident:
    drawn = Redrawn(followed, crossings, aside)
    incident = CutIncident(kind, backward=drawn.backward)
    incident.stranded = list(dict.fromkeys(drawn[node] for node in (*stranded, *aside)))
    if crossings:
        incident.crossing = crossings[0]
        incident.cut = _telling(crossings[0], first_before(crossings[0], stranded))
        incident.node = drawn[incident.cut]
    else:
        incident.node = next(iter(incident.stranded or drawn.backward.roots), None)
    return incident


def _by_blame(crossings: list[Crossing]) -> list[Crossing]:
    """A mask or an index that is made from the same values is seldom meant to carry a gradient."""
    cuts = (one for one in crossings if one.head.kind is not GapKind.FROZEN)
    return sorted(cuts, key=lambda one: one.is_choice)


def first_before(crossing: Crossing, stranded: list[Node]) -> Gap:
    """Of several calls with gradients off, the first that has such a weight behind it."""
    keys, seen = set(map(key_of, stranded)), set[Node]()
    members = sorted(crossing.members, key=lambda gap: gap.call.time if gap.call else 0)
    with_weight = (gap for gap in members if keys & set(map(key_of, attached(gap.inputs, seen))))
    return next(with_weight, members[0])


def _telling(crossing: Crossing, first: Gap) -> Gap:
    """In `x.detach().numpy()` the detach is only there for what follows it.

    So is any cut on the way into a weight.
    """
    if crossing.into_weight:
        return crossing.into_weight
    if first.kind not in _ONLY_DETACH:
        return first
    beside = (gap for gap in crossing.onward if line_key(gap.call) == line_key(first.call))
    return next((gap for gap in beside if gap.kind in _CANNOT_BE_UNDONE), first)


def _weights_in_optimizers(frames: Sequence[FrameVariables]) -> set[Memory]:
    objects = (one for one in values_in(frames) if isinstance(one, Instance))
    return {weight for one in objects if one.role is Role.OPTIMIZER for weight in one.weights}
