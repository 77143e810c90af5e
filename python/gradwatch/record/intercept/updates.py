"""The part of an optimizer's step that moves the weights, recorded as one event where it can be.

PyTorch's own optimizers run with the mode off, which is most of what makes watching cheap. If a
live node holds a parameter, the mode stays on to see which op writes, and what changes. Any other
optimizer may write to anything, so its update is a chore.
"""

from itertools import repeat
from operator import attrgetter, lt

from torch.optim import LBFGS, Optimizer

from gradwatch.record.calls import log, storages
from gradwatch.record.intercept import mode
from gradwatch.record.intercept.chores import Chore
from gradwatch.record.nans import forward
from gradwatch.record.passes import running
from gradwatch.record.saves import alarms, graph, live, unwritable, writes
from gradwatch.record.torch import tensors
from gradwatch.trace.model import Call

_grad = attrgetter("grad")


def is_builtin(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.optim.")


class Update:
    _chore: Chore | None = None
    _place: int | None = None
    _is_one_event = False

    def __init__(self, optimizer: Optimizer, call: Call, runs_alone: bool) -> None:
        """`runs_alone` says that no closure or hook will run within it."""
        self._call, self._thread = call, log.here.log
        groups, moves_all = optimizer.param_groups, type(optimizer) is LBFGS
        self._weights = [
            p for group in groups for p in group["params"] if moves_all or p.grad is not None
        ]
        self._storages = storages.of_all(self._weights)
        # A fused step bumps no version, so only what PyTorch is known to do tells of its writes.
        self._is_sure_to_write = is_builtin(optimizer) and not moves_all
        if runs_alone and is_builtin(optimizer):
            self._is_one_event = not self._holds_a_saved_weight()
        elif runs_alone and not (self._thread.step or graph.is_any_alive()):
            self._chore = Chore(optimizer)
            self._is_one_event = self._chore.is_skipped
        self._versions = tensors.versions(self._weights)
        self._finite = forward.finite_among(self._weights) if forward.is_on else None

    def _holds_a_saved_weight(self) -> bool:
        if not graph.is_any_alive():
            return False
        written, held = self._weights, self._storages
        grads = [grad for grad in map(_grad, written) if grad is not None]
        # Most gradients are new, and no call has used them.
        are_new = storages.known.keys().isdisjoint(tensors.tensor_addresses(grads))
        if self._thread.has_unseen_calls or not are_new:
            written, held = written + grads, held + storages.of_all(grads)
        if any(map(log.may_be_saved, held, written)):
            graph.catch_up()
        if not live.by_save:
            return False
        saves = [one for storage in held for one in live.on(storage)]
        writes.drop_freed_unwatched(saves)
        if saves and (run := running.current()):
            run.examine().examined.release_finished(saves)
        return any(one.is_live for one in saves)

    def open(self) -> None:
        if self._chore:
            self._thread.chore = self._call
        if self._is_one_event:
            self._place = mode.switch_off()

    def close(self) -> None:
        if self._chore:
            self._thread.chore = None
        mode.switch_back(self._place)

    def record(self, error: BaseException | None) -> None:
        if self._finite:
            forward.note_step(self._call, self._finite)
        after = tensors.versions(self._weights)
        if self._chore:
            # Writes through `.data` leave no sign, so an optimizer that makes them stays watched.
            is_in_place = storages.of_all(self._weights) == self._storages
            are_bumped = bool(after) and all(map(lt, self._versions, after))
            self._chore.end(error, is_in_place and are_bumped)
        if not self._is_one_event:
            return
        changes = [*zip(self._weights, self._storages, self._versions, after, repeat(None))]
        if error or not self._is_sure_to_write:
            changes = [change for change in changes if change[3] > change[2]]
        writes.record(self._call, changes, [])
        if error and (incident := unwritable.explain(self._call, error, [], self._weights)):
            alarms.report(incident)
