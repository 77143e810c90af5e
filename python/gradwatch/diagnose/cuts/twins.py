"""The other cuts that one expression made. An edit of it undoes them all."""

from collections.abc import Hashable
from itertools import groupby

from gradwatch.diagnose.cuts.crossings import Crossing, Crossings
from gradwatch.diagnose.source.syntax import is_in_model
from gradwatch.trace.cuts import FollowedPass, Gap, GapKind
from gradwatch.trace.frames import line_key
from gradwatch.trace.sources import Sites


def is_needed_elsewhere(cut: Crossing, passes: dict[FollowedPass, Crossings], sites: Sites) -> bool:
    """For a target, for another loss, or to keep a graph out of the next turn."""
    place, served, routes = place_of(cut, sites), {}, set()
    for followed, crossings in passes.items():
        alike = (one for one in crossings.all if place_of(one, sites) == place)
        twins = [one for one in alike if one.behind]
        calls = [one.head.call for one in twins if one.head.call]
        met = (one.head.call for one in _unhidden(twins) if one.head.call)
        if any(call.time < run.call.time for call in met for run in followed.earlier[-1:]):
            return True
        if any(one.is_target for one in twins if one is not cut) or crossings.compares(twins):
            return True
        if twins and followed.steps:
            served[followed.run.call.time] = followed.steps[0].optimizer
        callers = {*sites.user_stack(followed.run.call)}
        stacks = (sites.user_stack(call) for call in calls if not is_in_model(call))
        routes |= {(*(site for site in stack if site not in callers),) for stack in stacks}
    # Optimizers that take turns have losses of their own. One of an earlier stage is done.
    turns = [optimizer for optimizer, _ in groupby(served[time] for time in sorted(served))]
    return len(turns) > len(set(turns)) or len(routes) > 1


def place_of(cut: Crossing, sites: Sites) -> Hashable:
    """Its expression. To leave a block of `no_grad` undoes every cut on its line."""
    call = cut.members[0].call
    return line_key(call) if cut.head.kind is GapKind.GRADIENTS_OFF else sites.of(call)


def _unhidden(twins: list[Crossing]) -> list[Crossing]:
    """Without those that another cut would still keep from the loss."""
    own = {gap for one in twins for gap in one.members}
    return [
        one
        for one in twins
        if all(node in own for node in one.above if isinstance(node, Gap) and node.severs)
    ]
