"""The arguments of a call that are no tensors, kept so that two calls can be compared."""

from itertools import compress, repeat
from typing import Any

import torch

Plain = dict[int | str, Any]
"""By position or keyword."""
MOST_ITEMS = 64
_SINGLE = (int, float, str, torch.dtype)
_GROUPS = (tuple, list, slice)
_KEPT = repeat(_SINGLE + _GROUPS)
_USUAL = frozenset((*_SINGLE, bool))


def among(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Plain:
    found: Plain = dict(compress(enumerate(args), map(isinstance, args, _KEPT)))
    if kwargs:
        found.update(compress(kwargs.items(), map(isinstance, kwargs.values(), _KEPT)))
    if _USUAL.issuperset(map(type, found.values())):
        return found
    return {at: [*v] if isinstance(v, list) else v for at, v in found.items() if _is_plain(v)}


def _is_plain(value: Any) -> bool:
    if type(value) is slice:
        value = (value.start, value.stop, value.step)
    if isinstance(value, (tuple, list)):
        return len(value) <= MOST_ITEMS and all(map(_is_plain, value))
    return value is None or value is ... or isinstance(value, _SINGLE)


def as_written(index: Any) -> str:
    return f"[{', '.join(map(_printed, index if isinstance(index, tuple) else (index,)))}]"


def _printed(part: Any) -> str:
    if isinstance(part, slice):
        ends = ("" if end is None else str(end) for end in (part.start, part.stop, part.step))
        return ":".join(ends).removesuffix(":")
    return "..." if part is ... else repr(part)
