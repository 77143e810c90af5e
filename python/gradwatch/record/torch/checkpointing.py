"""The insides of `torch.utils.checkpoint`, and what may differ when a function is run again."""

import inspect
import re
from collections.abc import Callable
from itertools import takewhile
from operator import attrgetter
from types import CodeType, FrameType
from typing import Any

import torch
from torch.utils import checkpoint

from gradwatch.record.torch import modes
from gradwatch.trace.frames import is_plumbing
from gradwatch.trace.model import Call

CheckpointError = checkpoint.CheckpointError
SPEED_OPTIONS = frozenset(("inplace", "requires_grad", "non_blocking", "copy"))
"""Code may choose these by the grad mode, since they change no value."""
_RANDOM_FILLS = (
    *("bernoulli_", "normal_", "uniform_", "random_", "exponential_"),
    *("cauchy_", "geometric_", "log_normal_"),
)
_RANDOM_STEMS = ("rand", "dropout", "rrelu", "gumbel", "multinomial", "attention", "poisson")
_STOP = checkpoint._StopRecomputationError
_ENTRANCES = ("checkpoint", "_checkpoint_impl")
"""A function that has `checkpoint` as its decorator passes only the second."""
FINAL_CHECK = (checkpoint._CheckpointFrame, "check_recomputed_tensors_match")
"""After a recomputation, it asks each saved tensor for its shape, dtype and device."""

State = tuple[Any, tuple[int, ...], tuple[Any, ...]]
"""A tensor's offset and strides, and then its shape, dtype, identity, version and need of grad."""
_attributes = attrgetter("shape", "dtype", "_cdata", "_version", "requires_grad")
_ORDINARY = frozenset((torch.Tensor, torch.nn.Parameter))
_address: Callable[[torch.Tensor], int] = torch._C._storage_address  # type: ignore[attr-defined]


def address_and_state(tensor: torch.Tensor) -> tuple[int, State] | None:
    """All that is needed to tell later what was packed, unless it is no ordinary tensor."""
    if type(tensor) not in _ORDINARY:
        return None
    try:
        with modes.no_function_modes():
            return _address(tensor), (tensor.storage_offset(), tensor.stride(), _attributes(tensor))
    except RuntimeError:
        return None


def is_forward_pack(pack: Callable[..., Any]) -> bool:
    return getattr(pack, "__qualname__", "").startswith("_checkpoint_hook.")


def is_recomputation_pack(pack: Callable[..., Any]) -> bool:
    return getattr(pack, "__qualname__", "").startswith("_recomputation_hook.")


def state_of(pack: Callable[..., Any]) -> dict[str, Any]:
    """The attributes of the checkpoint that either hook is for, which live as long as its saves."""
    plain = inspect.unwrap(pack)
    cells = dict(zip(plain.__code__.co_freevars, plain.__closure__, strict=True))
    if "frame" in cells:
        frame = cells["frame"].cell_contents
    else:
        frame = cells["target_frame_ref"].cell_contents()
    return vars(frame) if frame else {}


def enclosing_call(frame: FrameType | None) -> tuple[FrameType, tuple[Any, ...]] | None:
    """The innermost running `checkpoint(...)`, and the arguments for its function."""
    while frame:
        if frame.f_code.co_name in _ENTRANCES and is_own_code(frame.f_code):
            return frame, frame.f_locals["args"]
        frame = frame.f_back
    return None


def is_own_code(code: CodeType) -> bool:
    return code.co_filename == checkpoint.__file__


def is_own_call(call: Call) -> bool:
    """The checkpoint made it, perhaps through other code of PyTorch's, and not its function."""
    codes = (code for code, _ in call.frames)
    return any(map(is_own_code, takewhile(lambda code: is_plumbing(code.co_filename), codes)))


def is_reentrant_function(function: type) -> bool:
    return function is checkpoint.CheckpointFunction


def is_early_stop(error: BaseException) -> bool:
    """A recomputation ends by this, once it has made the last tensor that backward needs."""
    return isinstance(error, _STOP)


def refused_position(error: BaseException) -> int | None:
    """Which of a checkpoint's packed tensors was the first to come out in another form."""
    found = re.search(r"tensor at position (\d+)", str(error))
    return int(found[1]) if found else None


def is_blank(op: str) -> bool:
    """It returns memory with whatever was in it."""
    return "empty" in op or op == "new"


def is_random_fill(op: str) -> bool:
    return op in _RANDOM_FILLS


def fills_after_saving(op: str) -> bool:
    return op.startswith("rrelu")


def may_be_random(op: str) -> bool:
    return op.strip("_") + "_" in _RANDOM_FILLS or any(stem in op for stem in _RANDOM_STEMS)
