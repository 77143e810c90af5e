"""Comparing runs by their gradients. Each check gives what is wrong, or None."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from gradwatch.hosts.cli.repair.runs import Gradient, Key, Run, Track, Use
from gradwatch.wording import listing, say

_UPDATES = {Use.STEPPED, Use.BY_HAND}
TOLERANCE = 1e-3
_ROUNDINGS = 4
_NOISE = 1e-2
"""A gradient may be nothing but rounding, as that of a bias before BatchNorm is."""


def changed_step(before: Run, after: Run, *, whole: bool) -> str | None:
    """A step that had worked. Unless `whole`, `after` may have ended early at another error."""
    for key, track in _judged(before, after):
        other = _of(after, key)
        is_known = key.owner is not None or other.count > 0
        if whole and is_known and other.count < track.worked and track.learned_until:
            return say("repair.harm.dropped_step", weight=track.name, step=other.count + 1)
        if step := _first_difference(track, other, track.worked, _tolerance(before, after)):
            return say("repair.harm.changed_step", weight=track.name, step=step)
    return None


def different_result(copies: Run, after: Run) -> str | None:
    """Against the run with copied saves, as far as both runs have right gradients."""
    for key, track in _judged(copies, after):
        other = _of(after, key)
        end = min(_sound(copies, track), _sound(after, other))
        step = _first_difference(track, other, end, _tolerance(copies, after))
        if not step and _is_whole(copies) and _is_whole(after) and key.use is Use.STEPPED:
            step = end + 1 if track.count != other.count else None
        if step:
            return say("repair.harm.different_result", weight=track.name, step=step)
    return None


def lost_gradient(before: Run, copies: Run, after: Run) -> str | None:
    """A weight that learns in the program, or would with copied saves, and does not any more."""
    uses, lost = _weights(before, copies, after), {}
    for reference in (before, copies):
        never = _never_fed(reference, after, uses)
        for key in (*never, *_fed_no_longer(before, reference, after, uses)):
            lost[_weight(key)] = reference.tracks[key].name
    if not lost and not gets_past(copies, before) and after.unreached:
        return say("repair.harm.unreached", weights=listing(after.unreached, 2))
    return say("repair.harm.lost_gradient", weights=listing([*lost.values()], 2)) if lost else None


def gets_past(copies: Run, before: Run) -> bool:
    """Whether copied saves take the program past its failure, which a refused write prevents."""
    failure, reached = before.alarm_at or before.position, copies.position
    if not copies.failure or reached.steps > failure.steps:
        return True
    return copies.alarm_at is None and reached.passes >= failure.passes > 0


def is_reference(copies: Run, before: Run) -> bool:
    """Whether it has right gradients where the program has none. Some saves cannot be copied."""
    if copies.alarm_at is None or before.alarm_at is None:
        return gets_past(copies, before)
    return copies.alarm_at.steps > before.alarm_at.steps


def repeats(one: Run, other: Run) -> bool:
    """Whether two runs of the same text agree, without which a difference proves nothing."""
    return not any(
        _first_difference(track, _of(other, key), track.count, _tolerance(one))
        for key, track in _judged(one, other)
    )


def learners(run: Run) -> int:
    uses = _weights(run)
    keys = (key for key, track in run.tracks.items() if key.use in uses and track.learned_until)
    return len({(key.owner, key.place) for key in keys})


def _weights(*runs: Run) -> set[Use]:
    """What counts as a weight: what an optimizer owns, or else the next best that there is."""
    present = {key.use for run in runs for key in run.tracks}
    ranks = ({Use.STEPPED, Use.UNSTEPPED}, {Use.BY_HAND}, {Use.LEFT}, {Use.RETURNED})
    return next((uses for uses in ranks if uses & present), set())


def _judged(one: Run, other: Run) -> Iterator[tuple[Key, Track]]:
    uses = _weights(one, other) | {Use.LEFT}
    return ((key, track) for key, track in one.tracks.items() if key.use in uses)


def _never_fed(reference: Run, after: Run, uses: set[Use]) -> Iterator[Key]:
    learning = {key for key, track in after.tracks.items() if track.learned_until}
    fed = set(map(_weight, learning))
    # A tensor that is made anew from earlier results starts with other values once those differ.
    known = set(map(_weight, reference.tracks))
    strangers = Counter(shape for owner, _, shape in fed - known if owner is None)
    owners = {key.owner for key in after.tracks}
    for key, track in reference.tracks.items():
        is_fed = key in learning if key.use in _UPDATES else _weight(key) in fed
        is_idle = key.use is Use.UNSTEPPED and key.owner not in owners and after.position.steps
        if key.use in uses and track.learned_until and not (is_fed or is_idle):
            strangers[key.shape] -= 1
            if key.owner is not None or strangers[key.shape] < 0:
                yield key


def _fed_no_longer(before: Run, reference: Run, after: Run, uses: set[Use]) -> Iterator[Key]:
    """Weights that learn up to the failure, and should beyond it."""

    def learning(run: Run) -> list[Key]:
        updated = (key for key in run.tracks if key.use in uses & _UPDATES)
        return [key for key in updated if run.tracks[key].learned_until > _of(before, key).worked]

    still = set(learning(after))
    busy = {key.owner for key in still}
    for key in learning(reference):
        # One that only an old graph holds, as it does a learned first state, may drop out.
        is_in_use = reference.tracks[key].used_until > _of(before, key).worked
        if key not in still and key in before.tracks and (is_in_use or key.owner not in busy):
            yield key


def _weight(key: Key) -> tuple[int | None, object, tuple[int, ...]]:
    """The same for a gradient that is stepped with as for one that a failure left waiting."""
    return key.owner, key.place, key.shape


def _of(run: Run, key: Key) -> Track:
    return run.tracks.get(key) or Track("")


def _is_whole(run: Run) -> bool:
    return run.finished and not run.failure and run.alarm_at is None


def _sound(run: Run, track: Track) -> int:
    return track.worked if run.alarm_at or run.failure else track.count


def _tolerance(*runs: Run) -> float:
    return max(TOLERANCE, *(_ROUNDINGS * run.rounding for run in runs))


def _first_difference(one: Track, other: Track, end: int, tolerance: float) -> int | None:
    """Counted from 1."""
    shared = (at for at in one.kept if at < end and at in other.kept)
    return next(
        (at + 1 for at in shared if not _agree(one.kept[at], other.kept[at], tolerance)), None
    )


def _agree(one: Gradient, other: Gradient, tolerance: float) -> bool:
    finite = np.isfinite(one.sketch).all(), np.isfinite(other.sketch).all()
    if not all(finite):
        return not any(finite)
    size = np.linalg.norm(one.sketch) + _NOISE * one.scale
    return bool(np.linalg.norm(one.sketch - other.sketch) <= tolerance * size)
