"""The gradients that backward has handed out, and what is computed from them with no graph.

Such a call, as one that normalises a gradient by hand, is no part of a forward pass.
"""

from collections.abc import Iterable
from typing import Any
from weakref import ref

from torch import Tensor

from gradwatch.record import watches
from gradwatch.record.torch import tensors
from gradwatch.record.weak import forgetting
from gradwatch.trace.model import Call

_held_in: dict[int, ref[Any]] = {}
"""Storages, by address."""
_handed_out_at = 0


def note_pass(weights: list[Tensor], gradients: Iterable[Tensor]) -> None:
    global _handed_out_at
    _handed_out_at = next(watches.clock)
    for address in tensors.tensor_addresses(weights):
        _held_in.pop(address, None)  # an update by hand may have made it from its gradient
    note(gradients)


def note(made: Iterable[Tensor]) -> None:
    for tensor in made:
        if (address := tensors.address(tensor)) and address not in _held_in:
            _held_in[address] = ref(tensors.storage(tensor), forgetting(_held_in, address))


def are_among(addresses: Iterable[int]) -> bool:
    return not _held_in.keys().isdisjoint(addresses)


def are_worked_on(call: Call, operands: list[Tensor], made: list[Tensor]) -> bool:
    if call.in_backward or not are_among(tensors.tensor_addresses(operands)):
        return False
    is_in_a_new_forward = call.scope is not None and call.scope.time > _handed_out_at
    return not (is_in_a_new_forward or any(one.requires_grad for one in made))


def forget() -> None:
    _held_in.clear()
