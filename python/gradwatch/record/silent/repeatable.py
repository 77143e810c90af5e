"""Whether a node can be run once more on the side, with nothing to show for it but its result."""

import builtins
import dis
import inspect
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor

from gradwatch.record.torch import after_node, nodes
from gradwatch.record.torch.nodes import RealNode
from gradwatch.trace.model import Node

_STORES = {
    f"{verb}_{what}" for verb in ("STORE", "DELETE") for what in ("ATTR", "GLOBAL", "DEREF")
} | {"IMPORT_NAME"}
_PAST_THE_DISPATCHER = {
    *("apply", "backward", "grad", "autograd", "distributed", "cuda", "random", "ops", "save"),
    *("manual_seed", "seed", "numpy", "tolist", "data_ptr", "untyped_storage", "register_hook"),
}
"""Ops that write, draw or communicate are caught as they run. These would not be."""
_PURE_MODULES = {"torch", "torch.nn", "torch.nn.functional", "torch.linalg", "torch.fft", "math"}
_PURE_BUILTINS = "abs all any bool enumerate float int isinstance len list max min range reversed"
_PURE_NAMES = {*_PURE_BUILTINS.split(), "round", "slice", "sum", "tuple", "zip"}
_VALUES = (Tensor, int, float, complex, str, type(None), torch.dtype, torch.device, slice)


def is_repeatable(real: RealNode, node: Node, has_run: bool) -> bool:
    if not isinstance(real, nodes.CustomNode):
        wraps_custom = nodes.hides_saves(real) and node.call and node.call.op.endswith(".apply")
        return not (wraps_custom or nodes.runs_only_once(real, has_run))
    function = nodes.custom_backward(real)
    return function is not None and _is_inert((function, *after_node.attributes_of(real)), set())


def _is_inert(value: Any, seen: set[FunctionType]) -> bool:
    """Code that can reach only such things changes nothing but by tensor ops."""
    if isinstance(value, tuple):
        return all(_is_inert(item, seen) for item in value)
    if isinstance(value, ModuleType):
        return value.__name__ in _PURE_MODULES
    if isinstance(value, FunctionType):
        return value in seen or _is_pure(value, seen | {value})
    return isinstance(value, _VALUES)


def _is_pure(function: FunctionType, seen: set[FunctionType]) -> bool:
    reached = [*inspect.getclosurevars(function).nonlocals.values(), function.__defaults__]
    reached += (function.__kwdefaults__ or {}).values()
    codes = [function.__code__]
    for code in codes:
        codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
        if any(name in _PAST_THE_DISPATCHER or name.startswith("set_") for name in code.co_names):
            return False
        for step in dis.get_instructions(code):
            if step.opname in _STORES and step.argval not in code.co_cellvars:
                return False
            if step.opname == "LOAD_GLOBAL":
                as_builtin = None if step.argval in _PURE_NAMES else builtins
                reached.append(function.__globals__.get(step.argval, as_builtin))
    return _is_inert(tuple(reached), seen)
