"""Which gaps the values of a tensor came through. The marks are kept with its storage."""

from collections.abc import Iterable

from torch import Tensor

from gradwatch.record.calls import storages
from gradwatch.record.torch import tensors
from gradwatch.trace.cuts import Gap

MOST_MARKS = 16
MOST_ALIASES = 64
_WHOLE = 0

Marks = tuple[Gap, ...]


def of(tensor: Tensor) -> Marks:
    storage = storages.known.get(tensors.address(tensor))
    if storage is None or not storage.marks or tensors.is_parameter(tensor):
        return ()
    own, whole = storage.marks.get(tensors.identity(tensor)), storage.marks.get(_WHOLE, ())
    if own is None:  # no call shows the alias that `Variable(x.data)` makes
        return whole or next(reversed(storage.marks.values()))
    return joined((*own, *whole)) if whole else own


def put_on_memory(tensor: Tensor, marks: Marks) -> None:
    _put(tensor, _WHOLE, marks)


def put_on_alias(tensor: Tensor, marks: Marks, parent: Tensor) -> None:
    """The tensor that it was made from keeps its graph, and so must not share these."""
    if parent.requires_grad and tensors.base(parent).is_leaf:
        _put(parent, tensors.identity(parent), of(parent))
    _put(tensor, tensors.identity(tensor), marks)


def _put(tensor: Tensor, key: int, marks: Marks) -> None:
    storage = storages.of(tensor)
    table = storage.marks = storage.marks or {}
    table.pop(key, None)
    table[key] = marks
    if len(table) > MOST_ALIASES:
        del table[next(old for old in table if old != _WHOLE)]


def joined(gaps: Iterable[Gap]) -> Marks:
    """Of too many, as in a running total, the oldest and the newest."""
    found, half = tuple(dict.fromkeys(gaps)), MOST_MARKS // 2
    return found if len(found) <= MOST_MARKS else found[:half] + found[-half:]
