"""A write to memory that no node holds, as nearly all of a healthy loop's are.

It can spoil nothing, so it only joins the memory's history.
"""

from typing import Any, Self

from torch import Tensor

from gradwatch.record import watches
from gradwatch.record.calls import log, storages
from gradwatch.record.calls.entries import Entry
from gradwatch.record.intercept.close_look import CloseLook
from gradwatch.record.saves import writes
from gradwatch.record.torch import nodes, ops, tensors
from gradwatch.record.torch.nodes import RealNode
from gradwatch.record.torch.ops import Kind, Op
from gradwatch.trace.model import Call

_NORM = Kind.NORM


class UnheldWrite(CloseLook):
    _before: list[tuple[Tensor, storages.Storage, int]]

    @classmethod
    def of(
        cls, op: Op, call: Call, args: tuple[Any, ...], kwargs: Any, operands: list[Tensor]
    ) -> Self | None:
        if not op.writes_as_declared or watches.options.keep_going:
            return None
        targets, before = ops.expected_targets(op, args, kwargs), []
        for tensor in targets:
            storage = storages.of(tensor)
            if storage.saves or storage.waiting or not storage.links_aliases:
                return None
            if log.may_be_saved(storage, tensor):
                return None
            before.append((tensor, storage, tensors.version(tensor)))
        if op.kind is _NORM:
            call.statistics = tensors.tensor_addresses(targets)
        write = cls(op, call, args, operands, None)
        write._targets, write._before = targets, before
        return write

    def record_writes(self, entry: Entry | None, succeeded: bool = True) -> None:
        call, changes = self._call, []
        for tensor, storage, before in self._before:
            if (after := tensors.version(tensor)) != before or (succeeded and call.statistics):
                changes.append((tensor, storage, before, after, None))
                self.written.append(tensor)
        if changes:
            writes.record(call, changes, self._operands)

    def finish(
        self,
        entry: Entry | None,
        roots: list[RealNode],
        fresh: list[Tensor],
        cannot_wait: bool,
        is_eager: bool,
    ) -> None:
        if cannot_wait or any(map(nodes.may_hide_saves, roots)):
            super().finish(entry, roots, fresh, cannot_wait, is_eager)
