"""FSDP2 frees a weight after the forward pass, and fills the same memory again for backward.

That brings back the saved values, and so is no write, unless something wrote to the shards in
between. Then it passes that write on, and PyTorch checks no version.
"""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from gradwatch.record import watches
from gradwatch.record.calls import log, modules, storages
from gradwatch.record.intercept import mode
from gradwatch.record.passes import running
from gradwatch.record.saves import graph, live, writes
from gradwatch.record.torch import sharding, tensors
from gradwatch.trace.model import GATHER_OP, Call

_filled_at: WeakKeyDictionary[Any, int] = WeakKeyDictionary()


def gather(original: Callable[..., Any]) -> Callable[..., Any]:
    def wait_for_unshard(group: Any, /, *args: Any, **kwargs: Any) -> Any:
        fills = watches.is_recording() and watches.safely(sharding.is_about_to_fill, group)
        result = mode.call_outside(original, (group, *args), kwargs)
        if fills:
            watches.safely(_note_filled, group)
        return result

    return wait_for_unshard


def _note_filled(group: Any) -> None:
    since, _filled_at[group] = _filled_at.get(group, 0), next(watches.clock)
    for weight in sharding.weights_of(group):
        history = (write for shard in weight.shards for write in storages.of(shard).writes or ())
        later = [write.call for write in history if write.call.time > since]
        for copy in weight.copies:
            if not since:
                storages.of(copy).is_gathered = True
                memory = storages.memory_of(copy)
                memory.parameter = True
                memory.owners = {0: (modules.of(weight.module), weight.name)}
            if later:
                _pass_on(min(later, key=lambda call: call.time), copy)


def _pass_on(writer: Call, copy: Tensor) -> None:
    storage, run = storages.of(copy), running.current()
    if log.may_be_saved(storage, copy):
        graph.catch_up()
    if run and (saves := live.on(storage)):
        run.examine().examined.release_finished(saves)
    if not live.on(storage):
        return
    version = tensors.version(copy)
    spoiled = writes.record(writer, [writes.Change(copy, storage, version, version)], [])
    for one in spoiled:
        one.save.hits[-1].write.op = GATHER_OP
    if run:
        run.after_call([], [], spoiled)
