"""`--keep-going`: hooks around an in-place call whose saves could not be rescued afterwards.

The node of a write to a view hides its slots, and a call may overwrite what it has just saved.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from gradwatch.record import watches
from gradwatch.record.intercept.saved_hooks import Packer
from gradwatch.record.passes import running
from gradwatch.record.saves import live, rescue
from gradwatch.record.saves.live import LiveSave, Packed
from gradwatch.record.torch import modes, nodes, tensors
from gradwatch.trace.model import Call, KeptAs


class Keeper(Packer):
    def __init__(self, call: Call, targets: list[Tensor]) -> None:
        super().__init__((Tensor.detach, rescue.unpack), call)
        self.unpack = rescue.unpack  # type: ignore[method-assign]
        self._unwritten = {(tensors.address(t), tensors.version(t)) for t in targets}

    @classmethod
    def if_needed(cls, call: Call, targets: list[Tensor], operands: list[Tensor]) -> Keeper | None:
        if not modes.is_grad_enabled() or not modes.allows_saved_hooks():
            return None
        if nodes.are_tangents_made() or modes.is_transforming():
            return None
        addresses = tensors.tensor_addresses(operands)
        reads_target = any(addresses.count(at) > 1 for at in tensors.tensor_addresses(targets))
        writes_view = call.op == "__setitem__" or any(tensors.base(t) is not t for t in targets)
        return cls(call, targets) if reads_target or writes_view else None

    def __call__(self, tensor: Tensor) -> Packed:
        return rescue.pack(watches.safely(self._note, tensor), tensor)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name)

    def _note(self, tensor: Tensor) -> LiveSave:
        one = live.begin("tensor", tensor, self._call, KeptAs.CHECKED)
        one.has_hooks = True
        if (one.storage.address, one.save.version) in self._unwritten:
            one.keep_copy()
        if reads := running.current_reads():
            reads.saved_again(one)
        return self._list(one)
