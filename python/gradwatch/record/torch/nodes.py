"""Looking at autograd nodes, and reading the errors that they raise."""

import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import cache
from itertools import compress
from operator import methodcaller
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from gradwatch.record.torch import modes, tensors
from gradwatch.trace.frames import is_torch_file
from gradwatch.trace.model import IncidentKind

RealNode = Any
"""A node of PyTorch's graph, as opposed to its record."""
Gradients = Sequence[Tensor | None]

_C: Any = torch._C

next_sequence_number: Callable[[], int] = _C._autograd._get_sequence_nr
running_node: Callable[[], RealNode] = _C._current_autograd_node
sequence_number: Callable[[RealNode], int] = methodcaller("_sequence_nr")
AccumulateGrad = _C._functions.AccumulateGrad
CustomNode = _C._FunctionBase
UNBOUND = "CppFunction"
"""The class of nodes that Python has no class for: an extension's, and most `_foreach_` ops'."""
PEEKS_AT_SAVED = hasattr(_C._autograd.SavedTensor, "data")
"""Whether a saved tensor can be had with no version check and no unpack hook. Not so in 2.8."""

_checking_unpack_hooks: list[Callable[..., Any]] = []

_NODE_CLASSES = vars(_C._functions)
FLAT_OPS = ("round", "floor", "ceil", "trunc", "sign", "normal", "bernoulli", "poisson")
_FLAT = frozenset(
    kind for name, kind in _NODE_CLASSES.items() if name.split("Backward")[0].lower() in FLAT_OPS
)


def of(tensor: Tensor) -> RealNode:
    """None for a forbidden stale view, which is for PyTorch to complain of when it is used."""
    try:
        return tensor.grad_fn
    except RuntimeError:
        return None


def are_tangents_made() -> bool:
    return forward_ad._current_level >= 0


def as_it_stands(tensor: Tensor, fresh_version: int) -> RealNode:
    """The node of a view that has been written would be rebuilt by asking, so take its base's."""
    return of(tensor if tensors.version(tensor) == fresh_version else tensors.base(tensor))


def result_form(node: RealNode) -> tuple[tuple[int, ...] | None, torch.dtype | None]:
    """The shape and dtype of the first result of a node's forward op."""
    try:
        form = node._input_metadata[0]
        return tuple(form.shape), form.dtype
    except (RuntimeError, IndexError, TypeError):
        return None, None


def gradient_dtypes(node: RealNode) -> list[torch.dtype]:
    return [form.dtype for form in node._input_metadata]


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
    if PEEKS_AT_SAVED or not modes.dispatch_mode_count():
        return _saved_objects(node)
    with modes.no_dispatch_modes():  # unpacking calls detach
        return _saved_objects(node)


def saved_tensors(node: RealNode) -> list[tuple[str, Tensor]]:
    return [item for item in saved_objects(node) if isinstance(item[1], Tensor)]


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


def hook_slot(node: RealNode, name: str, pack: Any, unpack: Any) -> bool:
    """Put saved-tensor hooks on a tensor that is already saved, even on a stale one."""
    slot, _, index = name.removesuffix("]").partition("[")
    try:
        held = getattr(node, f"_raw_saved_{slot}")
        (held[int(index)] if index else held).register_hooks(pack, unpack)
    except (AttributeError, IndexError, RuntimeError):  # hidden, freed, or hooked already
        return False
    return True


def version_error(tensor: Tensor, expected: int) -> RuntimeError:
    """PyTorch's own, for a hook that stands in for its check."""
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: [{tensor.type()} {list(tensor.shape)}] is at version {tensor._version}; "
        f"expected version {expected} instead."
    )


def custom_backward(node: RealNode) -> Callable[..., Any] | None:
    """The user's own function, if calling it leaves the node's saves in place."""
    function = getattr(node, "_forward_cls", None)
    if function is None or getattr(function, "clear_saved_tensors_on_access", False):
        return None
    backward = function.backward
    # once_differentiable and custom_bwd only set a mode around it.
    while is_torch_file(getattr(getattr(backward, "__code__", None), "co_filename", "")):
        backward = getattr(backward, "__wrapped__", None)
    return backward  # type: ignore[no-any-return]


def by_edge(node: RealNode, returned: Any) -> tuple[Tensor | None, ...]:
    """A custom backward answers for every argument, but its node has edges only for tensors."""
    answers = returned if isinstance(returned, tuple) else (returned,)
    wanted = compress(answers, node.needs_input_grad)
    found = (source and next(wanted, None) for source, _ in node.next_functions)
    return tuple(one if isinstance(one, Tensor) else None for one in found)


def as_passed_on(node: RealNode, made: Gradients) -> Gradients:
    """The engine sums the gradient of a broadcast operand down to that operand's shape."""
    passed = list(made)
    for edge, (gradient, (source, at)) in enumerate(zip(made, node.next_functions, strict=False)):
        if gradient is not None and source and tensors.is_plain(gradient):
            passed[edge] = gradient.sum_to_size(source._input_metadata[at].shape)
    return passed


def custom_backward_code(node: RealNode) -> CodeType | None:
    return backward_code_of(getattr(node, "_forward_cls", None))


def backward_code_of(function: Any) -> CodeType | None:
    if function is None or function.__name__ == "CompiledFunction":
        return None
    return getattr(inspect.unwrap(function.backward), "__code__", None)


def is_flat(node: RealNode) -> bool:
    """It passes on a gradient of zeros, whatever it is given."""
    return type(node) in _FLAT or bool(getattr(node, "_saved_rounding_mode", None))


def hides_saves(node: RealNode) -> bool:
    return type(node).__name__ in ("CopySlices", UNBOUND)


def may_hide_saves(node: RealNode) -> bool:
    return hides_saves(node) or isinstance(node, CustomNode)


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

    kind: IncidentKind
    shape: tuple[int, ...] = ()
    found: int = 0
    expected: int = 0


_VERSION_ERROR = re.compile(
    r"modified by an inplace operation: \[(.*?)\](?:, which .*?,)? is at version (\d+); "
    r"expected version (\d+)"
)
_RELATED_ERRORS = {
    "backward through the graph a second time": IncidentKind.FREED,
    "has been detached in-place": IncidentKind.DETACHED,
    "No grad accumulator for a saved leaf": IncidentKind.DETACHED,
    "a view of a leaf Variable that requires grad": IncidentKind.LEAF_VIEW,
    "a leaf Variable that requires grad": IncidentKind.LEAF,
    "its base or another view of its base has been modified": IncidentKind.STALE_VIEW,
    "mode and is being modified inplace": IncidentKind.NO_GRAD_VIEW,
    "function that returns multiple views": IncidentKind.MULTI_VIEW,
    "view was created inside a custom Function": IncidentKind.FUNCTION_VIEW,
    "Inference tensors cannot be saved for backward": IncidentKind.INFERENCE,
    "of tensors does not require grad and does not have a grad_fn": IncidentKind.NO_GRAPH,
    "differentiated Tensors does not require grad": IncidentKind.INPUT_NOT_REQUIRED,
    "appears to not have been used in the graph": IncidentKind.UNUSED,
}
_WRITE_ERRORS = {
    "Inplace update to inference tensor": IncidentKind.INFERENCE_WRITE,
    "more than one element of the written-to tensor": IncidentKind.EXPANDED,
    "some elements of the input tensor and the written-to tensor": IncidentKind.OVERLAP,
}
"""These say nothing about any graph."""


def runs_only_once(node: RealNode, has_run: bool = False) -> bool:
    """Its kernel writes to a workspace that the forward pass filled, or is an extension's."""
    name: str = node.name()
    if name.startswith("Cudnn"):  # it works on a copy, until the engine runs it for the last time
        return has_run
    return name.startswith(("MiopenRnn", "LstmMps", "BatchNormWithUpdate")) or "CppNode<" in name


def read_error(error: BaseException) -> Refusal | None:
    if not isinstance(error, RuntimeError):
        return None
    text = str(error)
    if match := _VERSION_ERROR.search(text):
        shape = tuple(map(int, re.findall(r"\d+", match[1].rpartition("[")[2])))
        return Refusal(IncidentKind.VERSION, shape, int(match[2]), int(match[3]))
    return next((Refusal(kind) for words, kind in _RELATED_ERRORS.items() if words in text), None)


def read_write_error(error: BaseException) -> IncidentKind | None:
    text = str(error) if isinstance(error, RuntimeError) else ""
    return next((kind for words, kind in _WRITE_ERRORS.items() if words in text), None)


def allow_to_run(unpack_hook: Callable[..., Any]) -> None:
    """One of gradwatch's, which refuses a stale tensor as PyTorch does and has no other effect."""
    _checking_unpack_hooks.append(unpack_hook)


def unpack_hooks(node: RealNode, slot: Slot) -> list[Any]:
    """Of each tensor there. Without `PEEKS_AT_SAVED` there is no telling, and it is empty."""
    held = getattr(node, slot.raw)
    items = held if type(held) is tuple else (held,)
    return [item.unpack_hook for item in items] if PEEKS_AT_SAVED else []


def unpacking_errors(node: RealNode) -> Iterator[tuple[str, RuntimeError]]:
    """Ask PyTorch itself to unpack each slot, unless that would run a hook of the user's."""
    for slot in slots(node):
        try:
            hooks = unpack_hooks(node, slot)
            if all(hook is None or hook in _checking_unpack_hooks for hook in hooks):
                with modes.no_dispatch_modes() if modes.dispatch_mode_count() else nullcontext():
                    getattr(node, slot.unpacked)
        except RuntimeError as error:
            yield slot.name, error.with_traceback(None)


def refusals(node: RealNode) -> list[tuple[str, Refusal]]:
    read = ((slot, read_error(error)) for slot, error in unpacking_errors(node))
    return [(slot, refusal) for slot, refusal in read if refusal]


def is_intact(node: RealNode) -> bool:
    """A quick proof that no backward has freed it. False tells nothing."""
    for slot in slots(node) if PEEKS_AT_SAVED else ():
        try:
            held = getattr(node, slot.raw)
        except RuntimeError:  # freed
            return False
        for item in held if type(held) is tuple else (held,):
            if item.data is not None:
                return True
    return False


def is_freed(node: RealNode) -> bool:
    return any(refusal.kind is IncidentKind.FREED for _, refusal in refusals(node))


def rehearse(node: RealNode) -> Refusal | None:
    """Run a `CopySlices` node on zeros: only its error tells what it saved. It frees nothing."""
    try:
        form = node._input_metadata[0]
        with torch.no_grad():
            node(torch.zeros(form.shape, dtype=form.dtype, device=form.device))
    except RuntimeError as error:
        return read_error(error)
    return None
