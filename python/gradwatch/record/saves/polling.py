"""Finding the writes that a save has not met: by NumPy, an extension, or unwatched code."""

from collections.abc import Callable, Iterable

from gradwatch.record.saves import live, writes
from gradwatch.record.saves.live import LiveSave
from gradwatch.record.silent import fingerprints
from gradwatch.trace.model import UNKNOWN_OP, Call, Hit, KnownBy, Verdict, Write

MOST_POLLED = 500
"""The newest saves, so that the cost does not grow with the graphs that old cells keep alive."""
BYTES_PER_FINGERPRINT = 1 << 14
"""The fixed cost of one, in bytes that could be hashed in that time."""


def cost_of_comparing(saves: list[LiveSave]) -> int:
    return sum(BYTES_PER_FINGERPRINT + fingerprints.byte_count(one.save.region) for one in saves)


def everything(call: Call, known_by: KnownBy = KnownBy.WINDOW) -> None:
    counters(call, None, known_by)
    values(call, live.exposed.newest(MOST_POLLED), known_by)


def counters(
    call: Call,
    saves: Iterable[LiveSave] | None = None,
    known_by: KnownBy = KnownBy.WINDOW,
    op: str | None = None,
) -> list[LiveSave]:
    """Look for bumps. With `KnownBy.CALL`, they are known to be this call's."""
    found = []
    unseen: dict[object, Write] = {}

    def unseen_write(one: LiveSave, before: int, after: int) -> Write:
        name = op or (call.op if known_by is KnownBy.CALL else UNKNOWN_OP)
        write = Write(call, name, one.save.memory, before, after, known_by, one.counted_at)
        return unseen.setdefault((write.memory, before, write.since), write)

    polled = live.counted.newest(MOST_POLLED) if saves is None else [*saves]
    for one, now in zip(polled, live.versions(polled), strict=True):
        if now > one.save.seen_version:
            account_for_bumps(one, now, unseen_write)
            found.append(one)
        one.counted_at = call
    for write in unseen.values():
        writes.tell([write], Verdict.SAVED)
    return found


def account_for_bumps(
    one: LiveSave, found: int, unseen_write: Callable[[LiveSave, int, int], Write]
) -> None:
    """Find the writes up to that version in the memory's history, and stand in for the rest."""
    save = one.save
    reached, save.seen_version = save.seen_version, found
    if save.is_full:
        return
    since = save.call.time if save.call else 0
    history = one.storage.writes if one.storage.links_aliases else writes.without_storage
    bumps: list[Write] = []
    for write in history or ():
        is_counted = reached <= write.before < write.after <= found and not write.own_counter
        is_alike = one.storage.links_aliases or write.memory.shape == save.memory.shape
        if is_counted and is_alike and write.call.time >= since:
            if write.before > reached:
                bumps.append(unseen_write(one, reached, write.before))
            bumps.append(write)
            reached = write.after
    if reached < found:
        bumps.append(unseen_write(one, reached, found))
    for write in bumps:
        is_last = write is bumps[-1]
        changed, values = (one.is_known_to_differ(), one.values_now()) if is_last else (None, None)
        one.add_hit(Hit(write, True, one.overlaps(write.region) and changed, values))


def values(call: Call, saves: list[LiveSave], known_by: KnownBy = KnownBy.WINDOW) -> list[LiveSave]:
    """Compare the fingerprints of those that are exposed."""
    found = []
    for one in filter(live.exposed.has, saves):
        if one.has_changed():
            add_change(one, call, known_by)
            found.append(one)
        one.compared_at = call
    return found


def add_change(one: LiveSave, call: Call, known_by: KnownBy) -> None:
    version = one.save.seen_version
    write = Write(call, UNKNOWN_OP, one.save.memory, version, version, known_by, one.compared_at)
    one.add_hit(Hit(write, False, True, one.values_now()))
    writes.tell([write], Verdict.SAVED)
