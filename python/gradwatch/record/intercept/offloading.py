"""Offloading by hand: a saved tensor's storage is shrunk, and filled again before backward."""

from collections.abc import Callable
from numbers import Integral
from typing import Any

from gradwatch.record import watches
from gradwatch.record.calls import storages
from gradwatch.record.saves import graph


def resize_storage(original: Callable[..., Any]) -> Callable[..., Any]:
    def resize_(real: Any, *args: Any, **kwargs: Any) -> Any:
        if watches.is_recording():
            watches.safely(_before_resizing, real, *args)
        return original(real, *args, **kwargs)

    return resize_


def _before_resizing(real: Any, size: object = None, *_: object) -> None:
    """One that has no memory may have lost it unseen, as in compiled code."""
    storage, held = storages.known.get(real._cdata), real.nbytes()
    is_emptying = isinstance(size, Integral) and (int(size) < held or not held)
    if not is_emptying or (storage and storage.is_gathered):
        return
    graph.catch_up()
    if storage := storages.known.get(real._cdata):
        for bag in filter(None, (storage.saves, storage.waiting)):
            for one in bag.newest_while(lambda one: not one.save.was_emptied):
                one.before_emptying()
