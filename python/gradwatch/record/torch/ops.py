"""What to expect of a PyTorch function, known from its name and from PyTorch's schemas.

These only prepare for a write. Whether one happened is read from version counters and values.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cache
from types import BuiltinFunctionType, MethodDescriptorType, MethodWrapperType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradwatch.record.torch import lost_arguments, nodes, tensors
from gradwatch.trace.model import REBIND_OP, Call


class Kind(Enum):
    PLAIN = auto()
    """One of PyTorch's own, which writes only if a keyword tells it to."""
    UNDECLARED = auto()
    """It may write to any of its tensors."""
    IGNORED = auto()
    IN_PLACE = auto()
    UNCOUNTED = auto()
    """Writes, mostly to its first argument, and leaves the version alone."""
    NORM = auto()
    """May move running statistics, and leaves their version alone."""
    REBIND = auto()
    MOVE = auto()
    """Puts the tensors of a list on other memory, with their values and versions."""
    DETACH = auto()
    MAKE_LEAF = auto()
    EXPORT = auto()
    GRADIENT = auto()
    """Hands out a `.grad`, which a later backward adds to."""
    NEW_GRADIENT = auto()
    """Assigns to a `.grad`."""
    SWITCH = auto()
    """Turns gradients on or off."""
    ENCLOSING = auto()
    """Runs code whose own calls are recorded too."""


@dataclass(slots=True, frozen=True)
class Op:
    name: str
    kind: Kind = Kind.PLAIN
    is_method: bool = False
    takes_index: bool = False
    lists_operands: bool = False
    """Its tensors may come in a list, or one by one."""
    is_python: bool = False
    parameters: int = 0
    """For a function written in Python, the number of arguments that shows that none was lost."""
    writes_as_declared: bool = False
    """To its `expected_targets` and nothing else, and it shares no memory with the outside."""
    may_cut: bool = False
    """It can give values with no graph, though gradients are on and its operands have one."""
    is_only_noted: bool = False
    """It gets no entry in the log."""


# Reading a tensor's attributes inside other attribute access can deadlock the engine.
_WATCHED_GETTERS = {
    **dict.fromkeys(("data", "T", "mT", "H", "mH", "real", "imag"), Kind.PLAIN),
    "grad": Kind.GRADIENT,
    "__cuda_array_interface__": Kind.EXPORT,
}
_IGNORED = {
    *("size", "dim", "numel", "stride", "storage_offset", "element_size", "data_ptr"),
    *("is_floating_point", "is_complex", "is_contiguous", "untyped_storage", "__len__", "__hash__"),
    *("_record_function_enter_new", "_record_function_exit"),
    *("backward", "grad"),  # recorded where they enter the engine
    *("register_hook", "register_post_accumulate_grad_hook", "retain_grad", "share_memory_"),
}
_IN_PLACE_OPERATORS = {
    f"__i{name}__"
    for name in "add sub mul div truediv floordiv mod pow and or xor lshift rshift".split()  # noqa: SIM905
}
OBSERVING = "fused_moving_avg_obs_fake_quant"
"""It moves an observer's range, and computes its result from the new one."""
_KINDS = {
    OBSERVING: Kind.UNCOUNTED,
    "__setitem__": Kind.IN_PLACE,
    "_cudnn_rnn_flatten_weight": Kind.MOVE,
    "detach_": Kind.DETACH,
    "requires_grad_": Kind.MAKE_LEAF,
    **dict.fromkeys(_IN_PLACE_OPERATORS, Kind.IN_PLACE),
    **dict.fromkeys(("numpy", "__array__", "__dlpack__"), Kind.EXPORT),
    **dict.fromkeys(("batch_norm", "native_batch_norm", "instance_norm"), Kind.NORM),
}
_COLLECTIVES = {
    *("all_reduce", "broadcast", "reduce", "recv"),
    *("all_gather_into_tensor", "reduce_scatter_tensor"),
}
_RAW_OPS = (torch._ops.OpOverloadPacket, torch._ops.OpOverload)
_COMPARISONS = ("eq", "ne", "gt", "ge", "lt", "le", "not_equal")
_MAY_CUT = {
    *("detach", ".data", "item", "tolist", "float", "int", "index", "numpy", "array"),
    *("tensor", "as_tensor", "asarray", "new_tensor", "long", "bool", "byte", "to", "type"),
    *("argmax", "argmin", "argsort", "multinomial", "bucketize", "searchsorted"),
    *_COMPARISONS,
}
SAVES_INPUT_FOR_ITS_SHAPE = frozenset(("gather", "take", "take_along_dim", "masked_select"))
"""They read a little of a tensor that may be huge, so it must not be fingerprinted."""
RESHAPE_IN_PLACE = frozenset(
    ("t_", "transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_", "as_strided_")
)
"""They change no memory, but how the tensor reads it. That gives a view another node."""
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
SAVES_OWN_BUFFERS = frozenset((*_RECURRENT, "rrelu", "rrelu_"))
JOINING = frozenset(("stack", "vstack", "hstack", "cat", "concat", "concatenate"))
_SELECTING = ("__setitem__", "index_", "scatter_", "masked_", "put_", "fill_diagonal_", "embedding")
_WRITE_THEIR_ARGUMENT = (Kind.IN_PLACE, Kind.UNCOUNTED)
_WRITING_KEYWORDS = ("inplace", "out", "max_norm")
"""With the last, an embedding shortens the rows that it looks up."""
_OWN_MODULES = (
    *("torch", "torch._tensor", "torch.functional", "torch.nn.functional"),
    *("torch._C._nn", "torch._C._fft", "torch._C._linalg", "torch._C._special"),
)
_DECLARING = (Kind.PLAIN, Kind.IN_PLACE, Kind.NORM)
_NORM, _UNCOUNTED = Kind.NORM, Kind.UNCOUNTED
_NATIVE = (BuiltinFunctionType, MethodDescriptorType, MethodWrapperType)
_MOST_REMEMBERED = 5000

classified: dict[Callable[..., Any], Op] = {}


def classify(function: Callable[..., Any]) -> Op:
    op, parameters = _classify(function), lost_arguments.parameter_count(function)
    op = replace(op, parameters=parameters, may_cut=op.name.strip("_") in _MAY_CUT)
    op = replace(op, is_python=not isinstance(function, _NATIVE))
    is_lasting = "<locals>" not in getattr(function, "__qualname__", "")
    is_lasting |= getattr(function, "__module__", None) in _OWN_MODULES
    if is_lasting and len(classified) < _MOST_REMEMBERED:
        classified[function] = op
    return op


def _classify(function: Any) -> Op:
    name = getattr(function, "__name__", "call").partition(".")[0]
    if name in ("__get__", "__set__", "__delete__"):
        descriptor = function.__self__
        attribute = getattr(getattr(descriptor, "fget", descriptor), "__name__", "")
        if name == "__get__" and (kind := _WATCHED_GETTERS.get(attribute)):
            return Op(f".{attribute}", kind, is_only_noted=kind is Kind.GRADIENT)
        if (name, attribute) == ("__set__", "grad"):
            return Op(attribute, Kind.NEW_GRADIENT, is_only_noted=True)
        is_rebinding = (name, attribute) == ("__set__", "data")
        return Op(REBIND_OP, Kind.REBIND) if is_rebinding else Op(attribute, Kind.IGNORED)
    if name == "_set_grad_enabled":
        return Op(name, Kind.SWITCH, is_only_noted=True)
    if name in _IGNORED:
        return Op(name, Kind.IGNORED)
    kind = _KINDS.get(name, Kind.PLAIN)
    if name in _COLLECTIVES and not isinstance(function, _RAW_OPS):  # those return a new tensor
        kind = Kind.UNCOUNTED
    if kind is Kind.PLAIN and name.endswith("_") and not name.endswith("__"):
        kind = Kind.UNCOUNTED if name.startswith("_fused_") else Kind.IN_PLACE
    spared = 1 if kind is Kind.IN_PLACE else 0
    is_declared = kind in _DECLARING and _only_reads(function, name, spared)
    if kind is Kind.PLAIN and not is_declared:
        kind = Kind.UNDECLARED
    is_method = getattr(function, "__qualname__", "").startswith("Tensor")
    takes_index = name in ("__getitem__", "__setitem__")
    return Op(name, kind, is_method, takes_index, name == "einsum", writes_as_declared=is_declared)


def _only_reads(function: Any, name: str, start: int) -> bool:
    """Its arguments from that one on. PyTorch does not hold an extension to its schema."""
    is_native_method = getattr(function, "__objclass__", None) is Tensor.__base__
    if not (is_native_method or getattr(function, "__module__", None) in _OWN_MODULES):
        return False
    return not any(
        one.alias_info and one.alias_info.is_write and not one.kwarg_only
        for schema in torch._C._jit_get_schemas_for_operator(f"aten::{name}")
        for one in schema.arguments[start:]
        if "Tensor" in str(one.type)
    )


def has_array(index: Any) -> bool:
    """PyTorch saves a NumPy index without copying it."""
    return any(map(has_array, index)) if type(index) is tuple else isinstance(index, np.ndarray)


def values_read(op: Op, operands: list[Tensor]) -> list[Tensor]:
    """The arguments without those that give only a shape or a dtype."""
    if op.name.endswith("_like") or op.name.startswith("new_"):
        return []
    return operands[:1] if op.name.endswith("_as") or op.name == "to" else operands


def may_write(kwargs: dict[str, Any]) -> bool:
    for keyword in _WRITING_KEYWORDS:
        if keyword in kwargs and (value := kwargs[keyword]) is not None and value is not False:
            return True
    return False


def expected_targets(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    if op.kind is _NORM:
        return _moving_statistics(op, args, kwargs)
    if op.kind is _UNCOUNTED and op.name.startswith("_fused_"):
        # After the weights come their gradients, which it unscales, and the optimizer's state.
        is_scaled = kwargs.get("grad_scale") is not None
        return tensors.among(args[:5] if is_scaled else (*args[:1], *args[2:5]))
    if op.name == OBSERVING:
        return tensors.among(args[3:7])
    if op.kind in _WRITE_THEIR_ARGUMENT or kwargs.get("inplace"):
        first = args[0] if args else next(iter(kwargs.values()), None)
        return [first] if type(first) is Tensor else tensors.among((first,))
    if op.name.startswith("embedding") and kwargs.get("max_norm") is not None:
        return tensors.among(args[1:2])
    return tensors.among([kwargs["out"]]) if "out" in kwargs else []


def has_like_twin(name: str, target: Tensor) -> bool:
    """Whether the op without the underscore exists, and would give the target's dtype."""
    twin, device = name.strip("_"), target.device.type
    if twin.startswith(("logical_", "greater", "less")) or twin in _COMPARISONS:
        return target.dtype is torch.bool
    if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        return hasattr(Tensor, twin) and f"aten::{twin}" not in _autocast_ops(device)
    return hasattr(Tensor, twin)


@cache
def _autocast_ops(device: str) -> set[str]:
    overloads = torch._C._dispatch_get_registrations_for_dispatch_key(f"Autocast{device.upper()}")
    return {one.partition(".")[0] for one in overloads}


def looks_up(op: Op) -> bool:
    return op.takes_index or op.name == "index_select" or op.name in SAVES_INPUT_FOR_ITS_SHAPE


def writes_selected_parts(name: str) -> bool:
    return name.startswith(_SELECTING)


def may_skip_the_bump(op: Op, target: Tensor) -> bool:
    """On a GPU some `_foreach_` kernels forget it, as that of a moving average does."""
    if op.kind in (_UNCOUNTED, _NORM):
        return True
    return op.name.startswith("_foreach_") and not target.is_cpu


def is_kernels_own(call: Call, saved: Tensor, address: int) -> bool:
    """A buffer that PyTorch writes after saving it, by design: RReLU's slopes, cuDNN's states."""
    if call.op in _RECURRENT:
        return saved.dtype is torch.uint8
    return not (saved.requires_grad or address in call.arguments or address in call.results)


def uses_what_it_writes(op: Op, args: tuple[Any, ...]) -> bool:
    """An observer that is told not to quantize hands its input on."""
    return op.name == OBSERVING and bool(args[2:] and args[2])


def _moving_statistics(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    # torch.nn.functional passes its flag by keyword; torch's own functions have another order.
    flag = "use_input_stats" if op.name == "instance_norm" else "training"
    if len(args) > 5:
        return tensors.among(args[3:5]) if args[5] else []
    statistics = [*args[1:3], kwargs.get("running_mean"), kwargs.get("running_var")]
    return tensors.among(statistics) if kwargs.get(flag) else []


def possibly_saved(op: Op, args: tuple[Any, ...], operands: list[Tensor]) -> list[Tensor]:
    """The arguments that an op may save. In place, its first argument is also its result."""
    if op.name == "__setitem__":
        return tensors.among(args[1:2])
    slots = frozenset() if op.name == "copy_" else nodes.slots_of_op(op.name)
    if slots is None or "result" in slots:
        return operands
    return operands[1:] if slots else []
