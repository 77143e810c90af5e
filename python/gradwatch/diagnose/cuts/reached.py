"""Weights that backward did reach, and that still learned nothing at any step."""

from collections import Counter
from collections.abc import Hashable, Iterator

from gradwatch.trace.cuts import FlatNode, FollowedPass, Starved, attached, given_only_zeros, key_of
from gradwatch.trace.frames import line_key
from gradwatch.trace.model import Node, RecordedPass
from gradwatch.trace.recording import Recording


def behind_flat_nodes(starved: Starved) -> Iterator[tuple[FollowedPass, Node, list[Node]]]:
    """A flat node of each line, with the weights that only zeros came to through that line."""
    zeroed = {followed: given_only_zeros(followed.roots) for followed in starved.passes}
    left = set(starved.weights)
    for followed, nodes in zeroed.items():
        left -= {*map(key_of, attached(followed.roots))} - {*map(key_of, nodes)}
    for followed, nodes in zeroed.items():
        by_line: dict[Hashable, list[Node]] = {}
        for node in nodes:
            if isinstance(node, FlatNode) and node.call:
                by_line.setdefault(line_key(node.call), []).append(node)
        for flat in by_line.values():
            if weights := [node for node in attached(flat) if key_of(node) in left]:
                left -= set(map(key_of, weights))
                yield followed, flat[0], weights


def cleared(recording: Recording) -> Iterator[tuple[Starved, RecordedPass, list[Node]]]:
    """For each line that cleared them, of the passes from which no weight at all learns.

    To clear some of a pass's gradients is how a layer is held back, or a GAN's critic is spared.
    """
    owners = {key: one for one in recording.starved for key in one.weights & {*one.cleared_by}}
    told: set[Hashable] = set()
    for backward in reversed(recording.backwards.values()) if owners else ():
        leaves = [node for node in backward.executing if node.leaf]
        others = (node for node in leaves if key_of(node) not in owners)
        if backward.run.call.op != "backward" or any(node.is_parameter for node in others):
            continue
        by_line: dict[Hashable, list[Node]] = {}
        for node in leaves:
            if owner := owners.get(key := key_of(node)):
                by_line.setdefault(line_key(owner.cleared_by[key]), []).append(node)
        for line, weights in by_line.items():
            if line not in told:
                told.add(line)
                yield owners[key_of(weights[0])], backward, weights


def in_place_of_the_stepped(
    recording: Recording, told: set[Hashable]
) -> Iterator[tuple[Starved, RecordedPass, list[Node]]]:
    """Weights that never change, with the very shapes of all that an optimizer steps in vain.

    It is common for only some to go unused, beside a layer that is left out on purpose.
    """
    lines = set()
    for starved in recording.starved:
        if len(starved.weights) < starved.trainable or starved.cleared_by or starved.weights & told:
            continue
        idle, line = Counter(map(starved.shapes.get, starved.weights)), line_key(starved.step)
        for backward in recording.backwards.values():
            call = backward.run.call
            since = min(call.time, starved.first_step_at)
            still = [node for node in backward.executing if _stands_still(node, since)]
            is_for_the_step = call.op == "backward" and call.time < starved.step.time
            are_others = starved.weights.isdisjoint(map(key_of, still))
            are_alike = Counter(node.shape for node in still) == idle
            if is_for_the_step and are_others and are_alike and line not in lines:
                lines.add(line)
                yield starved, backward, still


def _stands_still(node: Node, since: int) -> bool:
    return node.leaf is not None and node.is_parameter and not node.leaf.was_changed(since)
