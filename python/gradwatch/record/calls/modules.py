"""One record for each `nn.Module` that has been called or named."""

import weakref
from types import CodeType, FrameType
from typing import Any

from torch import Tensor, nn

from gradwatch.record import watches
from gradwatch.record.calls import storages
from gradwatch.record.calls.local_variables import locals_of
from gradwatch.record.torch import entrances, modes, tensors
from gradwatch.record.weak import forgetting
from gradwatch.trace.model import Module

_known: dict[int, tuple[Module, weakref.ref[nn.Module]]] = {}
_real: dict[Module | None, weakref.ref[nn.Module]] = {}
"""The way back from a record, to ask whether a parent still holds its child."""


def of(real: nn.Module) -> Module:
    """Between two watches a model may have been rebuilt from its parts."""
    if (known := _known.get(id(real))) and known[0].described_at > watches.unbroken_since:
        return known[0]
    with watches.lock, modes.no_function_modes():
        return describe(real)


def find_owners(real: nn.Module, frame: FrameType | None) -> None:
    """Those whose methods are running, as in `actor.sample(x)`, which opens no module call."""
    while frame and frame.f_code is not entrances.MODULE_CALL_BODY:
        code, caller = frame.f_code, frame.f_back
        if not code.co_name.startswith("<"):  # a comprehension
            owner: Any = locals_of(frame).get(code.co_varnames[0]) if _is_method(code) else None
            if not (issubclass(type(owner), nn.Module) and _holds(owner, real)):
                return
            record, real = describe(owner), owner
            if caller and not record.calls:
                record.first_caller = ((caller.f_code, caller.f_lasti),)
                record.first_method = code.co_name
        frame = caller


def _is_method(code: CodeType) -> bool:
    """Not `__init__`, whose caller has no name for the module yet."""
    in_class = code.co_qualname.rpartition(".")[0].rpartition(".")[2].isidentifier()
    return in_class and code.co_argcount > 0 and not code.co_name.startswith("__")


def _holds(owner: nn.Module, real: nn.Module) -> bool:
    return any(one is real for one in entrances.modules_within(owner))


def alive() -> list[nn.Module]:
    return [real for _, reference in list(_known.values()) if (real := reference()) is not None]


def add_replica(real: nn.Module, replica: nn.Module) -> None:
    _known[id(replica)] = of(real), weakref.ref(replica, forgetting(_known, id(replica)))


def describe(real: nn.Module, seen: set[int] | None = None) -> Module:
    """Record a module's tree, and mark the memory of its parameters and buffers as theirs."""
    key, inplace = id(real), vars(real).get("inplace") is True
    if key not in _known or _known[key][0].inplace != inplace:  # an earlier report keeps its own
        record = Module(type(real).__name__, inplace, type(real).__module__.startswith("torch.nn."))
        _known[key] = record, weakref.ref(real, forgetting(_known, key))
        _real[record] = weakref.ref(real, forgetting(_real, record))
    module = _known[key][0]
    module.described_at = next(watches.clock)
    seen = seen if seen is not None else set()
    seen.add(key)
    children, parameters, buffers = entrances.module_members(real)
    module.weights = len(parameters)
    for name, tensor in (*parameters.items(), *buffers.items()):
        # torch.func.functional_call puts plain tensors in the place of parameters for a while.
        if isinstance(tensor, nn.Parameter if name in parameters else Tensor):
            memory = storages.memory_of(tensor)
            memory.parameter = name in parameters
            memory.owners = memory.owners or {}
            memory.owners.setdefault(tensors.region(tensor).offset, (module, name))
    for name, child in list(children.items()):
        if isinstance(child, nn.Module) and id(child) not in seen:
            record = describe(child, seen)
            module.weights += record.weights
            if _can_adopt(module, record, child):
                record.parent, record.attribute = module, name
    return module


def _can_adopt(module: Module, record: Module, child: nn.Module) -> bool:
    """A layer has its name from its first holder, for as long as that holds it."""
    if record.parent is module:
        return True
    former = _real[record.parent]() if record.parent in _real else None
    if former is not None and entrances.module_members(former)[0].get(record.attribute) is child:
        return False
    while module is not record and module.parent:
        module = module.parent
    return module is not record
