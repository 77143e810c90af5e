"""Every private or version-dependent part of PyTorch that gradwatch uses."""

import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from operator import attrgetter
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
import torch._dynamo.eval_frame
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from gradwatch.trace.model import Trouble

RealNode = Any
"""A node of PyTorch's graph, as opposed to its record."""

_C: Any = torch._C

no_function_modes = _C.DisableTorchFunction
no_dispatch_modes = _C._DisableTorchDispatch
dispatch_mode_count: Callable[[], int] = _C._len_torch_dispatch_stack
function_mode_count: Callable[[], int] = _C._len_torch_function_stack
function_mode_at = _C._get_function_stack_at
push_function_mode = _C._push_on_torch_function_stack
pop_function_mode = _C._pop_torch_function_stack
next_sequence_number: Callable[[], int] = _C._autograd._get_sequence_nr
running_node: Callable[[], RealNode] = _C._current_autograd_node
is_jit_tracing: Callable[[], bool] = _C._is_tracing
active_saved_hooks = _C._autograd._top_saved_tensors_default_hooks
push_saved_hooks = _C._autograd._push_saved_tensors_default_hooks
pop_saved_hooks = _C._autograd._pop_saved_tensors_default_hooks
DispatchMode = TorchDispatchMode
without_dispatch_modes = _disable_current_modes

shape: Callable[[Tensor], torch.Size] = _C.TensorBase.shape.__get__
"""Past any subclass's own property, such as the one that raises for a lazy parameter."""
set_storage = _C.TensorBase.set_

_version = attrgetter("_version")
_storage_address: Callable[[Tensor], int] = _C._storage_address
_is_functorch_wrapper = _C._functorch.is_functorch_wrapped_tensor
_unwrap_functorch = _C._functorch.get_unwrapped
_transforms_active = _C._are_functorch_transforms_active

AccumulateGrad = _C._functions.AccumulateGrad
CustomNode = _C._FunctionBase
MODULE_CALL = torch.nn.Module._wrapped_call_impl.__code__
MODULE_CALL_BODY = torch.nn.Module._call_impl.__code__
PEEKS_AT_SAVED = hasattr(_C._autograd.SavedTensor, "data")
"""Whether a saved tensor can be had with no version check and no unpack hook. Not so in 2.8."""

NATIVE_APPLY = not isinstance(vars(torch.autograd.Function)["apply"], classmethod)
"""If so, as in 2.16, an `apply` that was bound before the watch began passes no wrapper."""
node_creation_hook = getattr(torch.autograd.graph, "node_creation_hook", None)

# The calls that a function mode does not see, each as its owner and attribute.
ENGINE = (torch.autograd, "_engine_run_backward")
FUNCTION_APPLY = (
    torch.autograd.Function if NATIVE_APPLY else torch.autograd.function._SingleLevelFunction,
    "apply",
)
native_apply = vars(_C._FunctionBase)["apply"]
COMPILED_SWITCH = (torch._dynamo.eval_frame, "_maybe_set_eval_frame")
SCRIPT_CALLS = [(_C.ScriptFunction, "__call__"), (_C.ScriptMethod, "__call__")]
DDP_BROADCAST = (torch.distributed, "_broadcast_coalesced")
for _owner, _attribute in (ENGINE, FUNCTION_APPLY, COMPILED_SWITCH, *SCRIPT_CALLS):
    getattr(_owner, _attribute)

_NOTHING = torch.empty(0, device="cpu")
_NODE_CLASSES = vars(_C._functions)


def version(tensor: Tensor) -> int:
    """-1 for an inference tensor, which has no counter."""
    try:
        return tensor._version
    except RuntimeError:
        return -1


def versions(tensors: list[Tensor]) -> list[int]:
    try:
        return list(map(_version, tensors))
    except RuntimeError:
        return list(map(version, tensors))


def identity(tensor: Tensor) -> int:
    """The same for as long as the tensor lives, whatever becomes of its Python object."""
    return tensor._cdata


def base(tensor: Tensor) -> Tensor:
    found = tensor._base
    return tensor if found is None else found


def unwrap(tensor: Tensor) -> Tensor:
    """The plain tensor under the wrappers of `torch.func`."""
    while _is_functorch_wrapper(tensor):
        tensor = _unwrap_functorch(tensor)
    return tensor


def layers(tensor: Tensor) -> list[Tensor]:
    """The tensor, and those that `torch.func` wrapped in it. Each may have a graph of its own."""
    found = [tensor]
    while _is_functorch_wrapper(found[-1]):
        found.append(_unwrap_functorch(found[-1]))
    return found


def address(tensor: Tensor) -> int:
    """The identity of a tensor's storage, or 0 if it has none."""
    try:
        return _storage_address(tensor)
    except RuntimeError:
        return address(unwrap(tensor)) if _is_functorch_wrapper(tensor) else 0


def addresses(values: Sequence[Any]) -> list[int]:
    """The address of each value that is a tensor, and 0 for the others."""
    try:
        return [_storage_address(value) if isinstance(value, Tensor) else 0 for value in values]
    except RuntimeError:
        return [address(value) if isinstance(value, Tensor) else 0 for value in values]


def tensor_addresses(tensors: list[Tensor]) -> list[int]:
    """The same for tensors alone, at half the cost."""
    try:
        return list(map(_storage_address, tensors))
    except RuntimeError:
        return list(map(address, tensors))


def counter_of(tensor: Tensor) -> Tensor | None:
    """A tensor that shares this one's version counter but keeps none of its memory alive."""
    if _transforms_active():
        return None
    try:
        if type(tensor) is Tensor and not dispatch_mode_count():
            counter = tensor.detach()
        else:
            with no_dispatch_modes():
                counter = tensor.detach()
        counter.data = _NOTHING
    except RuntimeError:  # nested, meta and wrapper tensors take no other storage
        return _sparse_counter(tensor) if "sparse" in str(tensor.layout) else None
    return counter


def _sparse_counter(tensor: Tensor) -> Tensor | None:
    """A sparse tensor's indices are a view that shares its counter."""
    compressed_rows = tensor.layout in (torch.sparse_csr, torch.sparse_bsr)
    try:
        with no_dispatch_modes():
            plain = tensor.detach()
            if plain.is_sparse:
                return counter_of(plain._indices())
            return counter_of(plain.col_indices() if compressed_rows else plain.row_indices())
    except RuntimeError:
        return None


def sequence_number(node: RealNode) -> int:
    return node._sequence_nr()  # type: ignore[no-any-return]


def result_form(node: RealNode) -> tuple[tuple[int, ...] | None, torch.dtype | None]:
    """The shape and dtype of the first result of a node's forward op."""
    try:
        form = node._input_metadata[0]
        return tuple(form.shape), form.dtype
    except (RuntimeError, IndexError, TypeError):
        return None, None


class Slot(NamedTuple):
    """A place where a node may save tensors, with the attributes that peek at it and unpack it."""

    name: str
    raw: str
    unpacked: str


_CUSTOM_SLOTS = (Slot("tensors", "_raw_saved_tensors", "saved_tensors"),)


@cache
def _builtin_slots(kind: type) -> tuple[Slot, ...]:
    names = (name for name in vars(kind) if name.startswith("_raw_saved_"))
    return tuple(Slot(name.removeprefix("_raw_saved_"), name, name[4:]) for name in names)


def slots(node: RealNode) -> tuple[Slot, ...]:
    if isinstance(node, CustomNode):
        return _CUSTOM_SLOTS
    return _builtin_slots(type(node))  # type: ignore[arg-type]


def saved_objects(node: RealNode) -> list[tuple[str, Any]]:
    """What the node holds, by slot: tensors, or what a pack hook made of them.

    Without `PEEKS_AT_SAVED` this unpacks, so the caller must know that no hook packed them.
    """
    if PEEKS_AT_SAVED or not dispatch_mode_count():
        return _saved_objects(node)
    with no_dispatch_modes():  # unpacking calls detach
        return _saved_objects(node)


def _saved_objects(node: RealNode) -> list[tuple[str, Any]]:
    found = []
    for slot, raw, unpacked in slots(node):
        try:
            held = getattr(node, raw if PEEKS_AT_SAVED else unpacked)
        except RuntimeError:  # freed or stale
            continue
        if type(held) is tuple:
            items = [(f"{slot}[{index}]", item) for index, item in enumerate(held)]
            found += [(name, item.data if PEEKS_AT_SAVED else item) for name, item in items]
        else:
            found.append((slot, held.data if PEEKS_AT_SAVED else held))
    return found


def custom_backward_code(node: RealNode) -> CodeType | None:
    function = getattr(node, "_forward_cls", None)
    if function is None or function.__name__ == "CompiledFunction":
        return None
    return getattr(inspect.unwrap(function.backward), "__code__", None)


def hides_saves(node: RealNode) -> bool:
    return type(node).__name__ in ("CopySlices", "CppFunction")


@cache
def slots_of_op(op: str) -> frozenset[str] | None:
    """The slots of the nodes that an in-place op may make, or None for an unknown op."""
    stem = op.strip("_").replace("_", "") + "backward"
    kinds = [
        kind for name, kind in _NODE_CLASSES.items() if name.lower().rstrip("0123456789") == stem
    ]
    return (
        frozenset(slot.name for kind in kinds for slot in _builtin_slots(kind)) if kinds else None
    )


class Refusal(NamedTuple):
    """One of the autograd errors that gradwatch explains."""

    trouble: Trouble
    shape: tuple[int, ...] = ()
    found: int = 0
    expected: int = 0


_VERSION_ERROR = re.compile(
    r"modified by an inplace operation: \[(.*?)\](?:, which .*?,)? is at version (\d+); "
    r"expected version (\d+)"
)
_RELATED_ERRORS = {
    "backward through the graph a second time": Trouble.FREED,
    "has been detached in-place": Trouble.DETACHED,
    "No grad accumulator for a saved leaf": Trouble.DETACHED,
    "a view of a leaf Variable that requires grad": Trouble.LEAF_VIEW,
    "a leaf Variable that requires grad": Trouble.LEAF,
    "its base or another view of its base has been modified": Trouble.STALE_VIEW,
    "mode and is being modified inplace": Trouble.NO_GRAD_VIEW,
    "function that returns multiple views": Trouble.MULTI_VIEW,
    "view was created inside a custom Function": Trouble.FUNCTION_VIEW,
}


def read_error(error: BaseException) -> Refusal | None:
    if not isinstance(error, RuntimeError):
        return None
    text = str(error)
    if match := _VERSION_ERROR.search(text):
        shape = tuple(map(int, re.findall(r"\d+", match[1].rpartition("[")[2])))
        return Refusal(Trouble.VERSION, shape, int(match[2]), int(match[3]))
    return next((Refusal(kind) for words, kind in _RELATED_ERRORS.items() if words in text), None)


def refusals(node: RealNode) -> Iterator[tuple[str, Refusal]]:
    """Ask PyTorch itself which slots it would refuse to unpack."""
    for slot, raw, unpacked in slots(node):
        try:
            held = getattr(node, raw)
            items = held if type(held) is tuple else (held,)
            if not (PEEKS_AT_SAVED and any(item.unpack_hook for item in items)):
                with no_dispatch_modes():
                    getattr(node, unpacked)
        except RuntimeError as error:
            if refusal := read_error(error):
                yield slot, refusal


def rehearse(node: RealNode) -> Refusal | None:
    """Run a `CopySlices` node on zeros: only its error tells what it saved. It frees nothing."""
    try:
        form = node._input_metadata[0]
        with torch.no_grad():
            node(torch.zeros(form.shape, dtype=form.dtype, device=form.device))
    except RuntimeError as error:
        return read_error(error)
    return None


def engine_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    names = ("outputs", "grads", "keep_graph", "create_graph", "inputs")
    return dict(zip(names, args, strict=False), **kwargs)


def engine_arguments_in(frame: FrameType) -> dict[str, Any]:
    variables = frame.f_locals
    return engine_arguments((variables["t_outputs"], *variables["args"]), variables["kwargs"])


def is_checkpoint_pack(pack: Callable[..., Any]) -> bool:
    return getattr(pack, "__qualname__", "").startswith("_checkpoint_hook.")


def enclosing_checkpoint(frame: FrameType | None) -> tuple[FrameType, tuple[Any, ...]] | None:
    """The innermost running `checkpoint(...)`, and the arguments for its function."""
    while frame:
        module = frame.f_globals.get("__name__")
        if module == "torch.utils.checkpoint" and frame.f_code.co_name == "checkpoint":
            return frame, frame.f_locals["args"]
        frame = frame.f_back
    return None


def is_recomputation_pack(pack: Callable[..., Any]) -> bool:
    return getattr(pack, "__qualname__", "").startswith("_recomputation_hook.")


def is_checkpoint_function(function: type) -> bool:
    return function.__name__ == "CheckpointFunction"


def is_compiled_entry(frame: FrameType) -> bool:
    return frame.f_code.co_name == "compile_wrapper"


def hide_from_compiler(*functions: Callable[..., Any]) -> None:
    """Keep `torch.compile` from compiling these functions, or what they call."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for function in functions:
        frames.set_code_exec_strategy(function.__code__, skip)


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def module_members(
    module: torch.nn.Module,
) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """Children, parameters and buffers, without running any method that a user may override."""
    state = vars(module)
    return state.get("_modules", {}), state.get("_parameters", {}), state.get("_buffers", {})


@contextmanager
def unobserved() -> Iterator[None]:
    """Hide gradwatch's own tensor work from the user's modes and subclasses."""
    with no_function_modes(), no_dispatch_modes(), _C._DisableFuncTorch():
        yield
