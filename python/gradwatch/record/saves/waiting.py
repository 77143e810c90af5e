"""The saves that have met so many writes that they wait for backward instead.

Each still meets one write from every other expression, which may be the one that changes it.
"""

from gradwatch.record.calls.storages import Storage
from gradwatch.record.saves import polling
from gradwatch.record.saves.live import LiveSave
from gradwatch.trace.frames import instruction_key
from gradwatch.trace.model import Call, Hit, KnownBy


def wake(storage: Storage, call: Call) -> None:
    """Before a write: those that began to wait since this expression last wrote will meet it."""
    last = storage.written_at.get(place := instruction_key(call), 0)
    storage.written_at[place] = call.time
    woken = _waiting_since(storage, last)
    polling.counters(call, woken)
    for one in woken:
        account_for(one, call)
        one.join(storage)


def _waiting_since(storage: Storage, time: int) -> list[LiveSave]:
    """They are the newest, so there is no need to go through them all."""
    count = 1
    while True:
        newest = storage.waiting.newest(count) if storage.waiting else []
        if len(newest) < count or newest[0].waiting_since <= time:
            return [one for one in newest if one.waiting_since > time]
        count *= 2


def account_for(one: LiveSave, call: Call) -> None:
    """If its values have changed, find the write among those that it did not meet."""
    one.settle()
    if one.save.unread or any(hit.changed is not False for hit in one.save.hits):
        return
    if (changed := one.is_known_to_differ()) is not False:
        later = (write for write in one.storage.writes or () if write.call.time > one.met_at)
        write = next((write for write in later if one.overlaps(write.region)), None)
        if write:
            one.add_hit(Hit(write, False, changed, one.values_now()))
        elif changed:
            polling.add_change(one, call, KnownBy.WINDOW)
