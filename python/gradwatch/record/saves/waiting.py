"""The saves that have met so many writes that they wait for backward instead.

Each still meets one write from every other expression, which may be the one that changes it.
"""

from gradwatch.record.calls.storages import Storage
from gradwatch.record.saves import polling
from gradwatch.record.saves.live import LiveSave
from gradwatch.record.weak import WeakBag
from gradwatch.trace.frames import instruction_key
from gradwatch.trace.model import Call, Hit, KnownBy


def wake(storage: Storage, call: Call) -> None:
    """Before a write: those that began to wait since this expression last wrote will meet it."""
    last = storage.written_at.get(place := instruction_key(call), 0)
    storage.written_at[place] = call.time
    woken = (storage.waiting or WeakBag()).newest_while(lambda one: one.waiting_since > last)
    polling.counters(call, woken)
    for one in woken:
        account_for(one, call)
        one.join(storage)


def account_for(one: LiveSave, call: Call) -> None:
    """If its values have changed, find the write among those that it did not meet."""
    one.settle()
    if one.save.unread or one.save.may_have_changed:
        return
    if (changed := one.is_known_to_differ()) is not False:
        later = (write for write in one.storage.writes or () if write.call.time > one.met_at)
        near = (write for write in later if one.overlaps(write.region))
        write = min(near, key=lambda w: instruction_key(w.call) in one.idle_places, default=None)
        if write:
            one.add_hit(Hit(write, False, changed, one.values_now()))
        elif changed:
            polling.add_change(one, call, KnownBy.WINDOW)
