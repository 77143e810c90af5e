"""The gradients that overflowed as a GradScaler expects, and what is computed from them.

They are excused for one round, which ends with the next `backward`: that of a gradient penalty, or
the second part of a backward in two. Whatever keeps them for longer will spoil every step.
"""

from collections.abc import Iterable

from torch import Tensor

from gradwatch.record.calls import storages
from gradwatch.record.calls.storages import Storage
from gradwatch.record.torch import tensors
from gradwatch.trace.nans import Source

_round = 1
_held_in: set[Storage] = set()


def note(gradients: Iterable[Tensor], ends_round: bool) -> None:
    global _round
    if ends_round:
        _round += 1
        _held_in.clear()
    _held_in.update(storages.of(tensors.stored_values(one)) for one in gradients)


def round_of(read: list[Tensor]) -> int:
    """0 unless one of these is such a gradient."""
    held = map(storages.known.get, tensors.tensor_addresses(read) if _held_in else ())
    return 0 if _held_in.isdisjoint(held) else _round


def excuse(source: Source) -> bool:
    return source.overflow_round == _round and not source.in_update
