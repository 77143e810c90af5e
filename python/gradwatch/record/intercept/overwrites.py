"""What one call overwrites: looked at before it runs, and recorded after."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from gradwatch.record import watches
from gradwatch.record.calls import log, storages
from gradwatch.record.passes.running import RunningPass
from gradwatch.record.saves import attention, graph, live, polling, waiting, writes
from gradwatch.record.saves.copying import Copying
from gradwatch.record.saves.live import LiveSave
from gradwatch.record.saves.writes import Change
from gradwatch.record.torch import modes, ops, tensors
from gradwatch.record.torch.ops import Kind, Op
from gradwatch.trace.model import STEP_OP, Call, KnownBy, Region

MOST_EXPORTS = 4
_TOUCH_THEIR_ARGUMENT = (Kind.REBIND, Kind.MOVE, Kind.EXPORT, Kind.DETACH)


class Overwrites:
    _region: Region | None = None
    _copying: Copying | None = None

    def __init__(
        self,
        op: Op,
        call: Call,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        run: RunningPass | None,
    ) -> None:
        self._op, self._call, self._args, self._run = op, call, args, run
        self._kwargs = kwargs
        self._met: list[LiveSave] = []
        self.targets = ops.expected_targets(op, args, kwargs)
        if op.kind is Kind.NORM:
            call.statistics = tensors.addresses(self.targets)
        if op.kind in (Kind.REBIND, Kind.MOVE):
            self._old = [(one, storages.of(one), tensors.region(one)) for one in self._in_danger()]
        for tensor in self._in_danger():
            storage = storages.of(tensor)
            if op.kind is Kind.EXPORT:
                storage.mark_exported()
            self._catch_up_on(storage, tensor)
            if not storage.address:
                polling.counters(call)
            if storage.saves or storage.waiting:
                self._prepare(storage, tensor)

    def _in_danger(self) -> list[Tensor]:
        if self._op.kind in _TOUCH_THEIR_ARGUMENT:
            return tensors.among(self._args[:1])
        if self._op.kind is Kind.ENCLOSING and watches.options.keep_going:
            # The calls inside a custom Function are seen, but not those inside TorchScript.
            return [] if self._op.name.endswith(".apply") else self._operands()
        return self.targets

    def _operands(self) -> list[Tensor]:
        return tensors.among((*self._args, *self._kwargs.values()))

    def _catch_up_on(self, storage: storages.Storage, tensor: Tensor, late: bool = False) -> None:
        if log.may_be_saved(storage, tensor):
            graph.catch_up(after_a_write=late)

    def _prepare(self, storage: storages.Storage, tensor: Tensor) -> None:
        call, kind = self._call, self._op.kind
        if storage.waiting:
            waiting.wake(storage, call)
        saves = live.on(storage)
        writes.drop_freed_unwatched(saves)
        if self._run and not all(one.save.unread for one in saves):
            self._run.examine().examined.release_finished(saves)
        saves = live.on(storage)
        self._run.poll_counters(call, saves) if self._run else polling.counters(call, saves)
        if self._run:
            self._met += saves
        if live.exposed and kind is not Kind.EXPORT:
            # Or else this write would get the blame for what NumPy did before it.
            unpolled = [one for one in saves if one.compared_at is not call]
            if polling.values(call, unpolled):
                attention.trace_for_longer()
        if kind is Kind.EXPORT:
            memory = storage.evidence(tensor)
            memory.exports = (*memory.exports, call)[-MOST_EXPORTS:]
            for one in saves:
                one.expose()
        elif kind is Kind.DETACH:
            writes.note_detach(call, tensor, saves)
        elif kind is not Kind.MOVE:
            if self._op.name == "__setitem__":
                self._region = tensors.indexed_region(tensor, self._args[1])
            region = self._region or tensors.region(tensor)
            if self._copying is None:
                grows = modes.is_grad_enabled() and any(t.requires_grad for t in self._operands())
                moves = grows or self._op.name in ops.RESHAPE_IN_PLACE
                self._copying = Copying(self._op, call.time, makes_history=moves)
            self._copying.before_write(saves, tensor, region)
            # A step hardly ever leaves a weight as it was, and a GPU takes a dozen kernels to tell.
            if self._op.name == STEP_OP and not tensor.is_cpu:
                saves = [one for one in saves if not self._copying.will_be_refused(one, tensor)]
            writes.prepare(saves, region)

    def finish(
        self, operands: list[Tensor], before: list[int], after: list[int], succeeded: bool
    ) -> tuple[list[Tensor], list[LiveSave]]:
        """Returns the tensors that were written, and the saves that this spoiled."""
        found = self._record(operands, before, after, succeeded)
        if self._copying:
            self._copying.after_write()
        if self._run and (now_waiting := [one for one in self._met if one.waiting_since]):
            self._run.examine().guard(now_waiting)
        return found

    def _record(
        self, operands: list[Tensor], before: list[int], after: list[int], succeeded: bool
    ) -> tuple[list[Tensor], list[LiveSave]]:
        call, kind = self._call, self._op.kind
        if kind is Kind.REBIND and succeeded:
            return [], writes.rebind(call, *self._old[0])
        if kind is Kind.MOVE:
            for weight in self._old:
                writes.move(*weight)
            return [], []
        if kind is Kind.MAKE_LEAF and operands:
            storages.of(operands[0]).describe(operands[0]).made_leaf = call
        changes = self._changes(zip(operands, before, after, strict=True), succeeded)
        if not changes:
            return [], []
        spoiled = writes.record(call, changes, operands)
        written = [change.tensor for change in changes]
        if live.counted and not all(tensors.tensor_addresses(written)):
            # With no storage to go by, only counters link it to saves.
            spoiled += polling.counters(call, None, KnownBy.CALL)
        return written, spoiled

    def _changes(
        self, versions: Iterable[tuple[Tensor, int, int]], succeeded: bool
    ) -> list[Change]:
        targets = set(map(id, self.targets))
        changes, others = [], []
        for tensor, before, after in versions:
            if id(tensor) in targets:
                targets.remove(id(tensor))
                if after != before or (succeeded and self._may_write_uncounted(tensor)):
                    changes.append(Change(tensor, storages.of(tensor), before, after, self._region))
            elif after != before:
                others.append(Change(tensor, storages.of(tensor), before, after))
        return self._with_unannounced(changes, others) if others else changes

    def _with_unannounced(self, changes: list[Change], others: list[Change]) -> list[Change]:
        # An operand that is a view of the target changes version along with it.
        done = {tensors.address(change.tensor) or id(change.tensor) for change in changes}
        for change in others:
            storage = change.storage
            if self._op.kind is Kind.ENCLOSING and storage.writes:
                inner = storage.writes[-1]
                if inner.call.time > self._call.time:
                    change = change._replace(before=inner.after)
            key = storage.address or id(change.tensor)
            if key not in done and change.before < change.after:
                done.add(key)
                self._catch_up_on(storage, change.tensor, late=True)
                changes.append(change)
        return changes

    def _may_write_uncounted(self, tensor: Tensor) -> bool:
        if ops.may_skip_the_bump(self._op, tensor):
            return True
        # An in-place name with no bump is mostly a no-op, so only a fingerprint can convict it.
        saves = live.on(storages.known.get(tensors.address(tensor)))
        return bool(saves) and all(one.fingerprint and one.can_compare_at_once for one in saves)
