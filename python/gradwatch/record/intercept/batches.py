"""A `DataLoader`'s loading of a batch in the training process itself."""

from collections.abc import Callable
from typing import Any

from gradwatch.record import watches
from gradwatch.record.calls import log, stacks, storages
from gradwatch.record.intercept import mode
from gradwatch.record.intercept.chores import Chore
from gradwatch.record.torch import tensors
from gradwatch.trace.model import BATCH_OP, Call


def fetch(original: Callable[..., Any]) -> Callable[..., Any]:
    def load(fetcher: object, *args: Any, **kwargs: Any) -> Any:
        thread = log.here.log
        if thread.chore or not (watches.is_recording() and mode.is_on()):
            return original(fetcher, *args, **kwargs)
        chore = watches.safely(Chore, fetcher)
        call = watches.safely(stacks.capture, BATCH_OP, stacks.caller())
        place = None
        try:
            thread.chore = call
            if chore and chore.is_skipped:
                place = mode.switch_off()
            batch = original(fetcher, *args, **kwargs)
        except BaseException as error:
            if chore:
                watches.safely(chore.end, error)
            raise
        finally:
            thread.chore = None
            mode.switch_back(place)
        if chore and call:
            watches.safely(_end, chore, call, batch)
        return batch

    return load


def _end(chore: Chore, call: Call, batch: Any) -> None:
    chore.end(None)
    if chore.is_skipped:
        made = tensors.among(batch.values() if type(batch) is dict else (batch,))
        call.results = tensors.tensor_addresses(made)
        for storage in storages.of_all(made):
            storage.claim(call)
