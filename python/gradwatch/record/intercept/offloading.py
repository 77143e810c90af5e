"""Offloading by hand: a saved tensor's storage is shrunk, and filled again before backward."""

from collections.abc import Callable
from typing import Any

from gradwatch.record import watches
from gradwatch.record.calls import storages
from gradwatch.record.saves import graph, live


def resize_storage(original: Callable[..., Any]) -> Callable[..., Any]:
    def resize_(real: Any, *args: Any, **kwargs: Any) -> Any:
        if watches.is_recording():
            watches.safely(_before_resizing, real, *args)
        return original(real, *args, **kwargs)

    return resize_


def _before_resizing(real: Any, size: object = None, *_: object) -> None:
    storage = storages.known.get(real._cdata)
    if not (isinstance(size, int) and size < real.nbytes()) or (storage and storage.is_gathered):
        return
    graph.catch_up()
    storage = storages.known.get(real._cdata)
    for one in live.on(storage) + live.waiting_on(storage):
        one.before_emptying()
