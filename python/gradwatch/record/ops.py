"""What to expect of a PyTorch function, known from its name alone.

Names only prepare for a write. Whether one happened is read from version counters and values.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np
from torch import Tensor

from gradwatch.trace.model import REBIND_OP


class Kind(Enum):
    PLAIN = auto()
    IN_PLACE = auto()
    UNCOUNTED = auto()
    """Writes to its first argument and leaves the version alone."""
    NORM = auto()
    """May move running statistics, and leaves their version alone."""
    REBIND = auto()
    DETACH = auto()
    MAKE_LEAF = auto()
    EXPORT = auto()
    ENCLOSING = auto()
    """Runs code whose own calls are recorded too."""


@dataclass(slots=True, frozen=True)
class Op:
    name: str
    kind: Kind = Kind.PLAIN
    is_method: bool = False


# Reading a tensor's attributes inside other attribute access can deadlock the engine.
_WATCHED_GETTERS = {"data", "T", "mT", "H", "mH", "real", "imag"}
_IGNORED = {
    *("size", "dim", "numel", "stride", "storage_offset", "element_size", "data_ptr"),
    *("is_floating_point", "is_complex", "is_contiguous", "untyped_storage", "__len__", "__hash__"),
    *("_set_grad_enabled", "_record_function_enter_new", "_record_function_exit"),
    *("backward", "grad"),  # recorded where they enter the engine
    *("register_hook", "register_post_accumulate_grad_hook", "retain_grad", "share_memory_"),
}
_IN_PLACE_OPERATORS = {
    f"__i{name}__"
    for name in "add sub mul div truediv floordiv mod pow and or xor lshift rshift".split()  # noqa: SIM905
}
_KINDS = {
    "__setitem__": Kind.IN_PLACE,
    "detach_": Kind.DETACH,
    "requires_grad_": Kind.MAKE_LEAF,
    **dict.fromkeys(_IN_PLACE_OPERATORS, Kind.IN_PLACE),
    **dict.fromkeys(("numpy", "__array__", "__dlpack__"), Kind.EXPORT),
    **dict.fromkeys(("batch_norm", "native_batch_norm", "instance_norm"), Kind.NORM),
    **dict.fromkeys(("all_reduce", "broadcast", "reduce", "recv"), Kind.UNCOUNTED),
    **dict.fromkeys(("all_gather_into_tensor", "reduce_scatter_tensor"), Kind.UNCOUNTED),
}
_MOST_REMEMBERED = 5000

classified: dict[Callable[..., Any], Op | None] = {}
"""None for a function that is passed straight through."""


def classify(function: Callable[..., Any]) -> Op | None:
    op = _classify(function)
    if len(classified) < _MOST_REMEMBERED and "<locals>" not in getattr(
        function, "__qualname__", ""
    ):
        classified[function] = op
    return op


def _classify(function: Any) -> Op | None:
    name = getattr(function, "__name__", "call").partition(".")[0]
    if name in ("__get__", "__set__", "__delete__"):
        attribute = getattr(function.__self__, "__name__", "")
        if name == "__set__":
            return Op(REBIND_OP, Kind.REBIND) if attribute == "data" else None
        return Op(f".{attribute}") if attribute in _WATCHED_GETTERS else None
    if name in _IGNORED:
        return None
    kind = _KINDS.get(name, Kind.PLAIN)
    if kind is Kind.PLAIN and name.endswith("_") and not name.endswith("__"):
        kind = Kind.UNCOUNTED if name.startswith("_fused_") else Kind.IN_PLACE
    return Op(name, kind, getattr(function, "__qualname__", "").startswith("Tensor"))


def tensors_in(values: Any) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple) and value and not _is_plain_data(value):
            found += tensors_in(value)
    return found


def _is_plain_data(values: list[Any] | tuple[Any, ...]) -> bool:
    # The argument of torch.tensor can be a very long list, or a list of such lists.
    if len(values) <= 8:
        return False
    first = values[0]
    while isinstance(first, list | tuple) and first:
        first = first[0]
    return isinstance(first, int | float)


def has_array(index: Any) -> bool:
    """PyTorch saves a NumPy index without copying it."""
    parts = index if type(index) is tuple else (index,)
    return any(isinstance(part, np.ndarray) for part in parts)


def values_read(op: Op, tensors: list[Tensor]) -> list[Tensor]:
    """The arguments without those that give only a shape or a dtype."""
    if op.name.endswith("_like") or op.name.startswith("new_"):
        return []
    return tensors[:1] if op.name.endswith("_as") or op.name == "to" else tensors


def expected_targets(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    if op.kind is Kind.NORM:
        return _moving_statistics(op, args, kwargs)
    if op.kind in (Kind.IN_PLACE, Kind.UNCOUNTED) or kwargs.get("inplace") is True:
        return tensors_in(args[:1] or list(kwargs.values())[:1])
    return tensors_in([kwargs.get("out")])


def _moving_statistics(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    # torch.nn.functional passes its flag by keyword; torch's own functions have another order.
    flag = "use_input_stats" if op.name == "instance_norm" else "training"
    if len(args) > 5:
        return tensors_in(args[3:5]) if args[5] else []
    statistics = [*args[1:3], kwargs.get("running_mean"), kwargs.get("running_var")]
    return tensors_in(statistics) if kwargs.get(flag) else []
