"""The gradients that overflowed as a GradScaler expects, and what is computed from them.

They are excused for one round, which ends as the scaler updates its scale. Until then they may feed
a gradient penalty, or the second part of a backward in two. Whatever keeps them for longer will
spoil every step.
"""

from collections.abc import Iterable

from torch import Tensor

from gradwatch.record.calls import storages
from gradwatch.record.calls.storages import Storage
from gradwatch.record.torch import tensors
from gradwatch.trace.model import Call
from gradwatch.trace.nans import Source

_round = 1
_held_in: dict[Storage, int] = {}
"""With the round of each. They stay for a read that comes after the update."""
may_overflow: bool | None = None
"""What the scale of this round allows, or None until a scaled pass has run in it."""


def is_by_scaler(call: Call) -> bool:
    return any(code.co_filename.endswith("grad_scaler.py") for code, _ in call.frames)


def note_call(call: Call) -> None:
    is_open = _held_in or may_overflow is not None
    if is_open and call.frames and call.frames[0][0].co_name == "update" and is_by_scaler(call):
        end_round()


def note_scaled_pass(is_scale_large: bool) -> None:
    global may_overflow
    may_overflow = is_scale_large


def end_round() -> None:
    global _round, may_overflow
    _round, may_overflow = _round + 1, None


def note(gradients: Iterable[Tensor]) -> None:
    for storage in [one for one, made_in in _held_in.items() if made_in < _round]:
        del _held_in[storage]
    _held_in.update((storages.of(tensors.stored_values(one)), _round) for one in gradients)


def round_of(read: list[Tensor]) -> int:
    """0 unless one of these is such a gradient."""
    held = map(storages.known.get, tensors.tensor_addresses(read) if _held_in else ())
    return min((_held_in[one] for one in held if one in _held_in), default=0)


def excuse(source: Source) -> bool:
    return source.overflow_round == _round and not source.in_update
