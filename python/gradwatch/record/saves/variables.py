"""Describing the variables on the stack, once an alarm is raised. None of the user's code runs."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from inspect import CO_OPTIMIZED, getattr_static
from itertools import chain, islice
from keyword import iskeyword
from types import (
    FrameType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradwatch.record.calls import log, storages, threads
from gradwatch.record.calls.local_variables import locals_of
from gradwatch.record.saves import graph
from gradwatch.record.silent import fingerprints
from gradwatch.record.torch import entrances, tensors
from gradwatch.trace.frames import frames_from, is_users_file
from gradwatch.trace.model import Save
from gradwatch.trace.variables import (
    Constant,
    Container,
    FrameVariables,
    Function,
    Instance,
    Role,
    TensorValue,
    Value,
    Variables,
)

MOST_VALUES = 30_000
ITEMS_PER_END = 32
MOST_KEYS = 1000
_ROLES: dict[type, Role] = {
    nn.Module: Role.MODULE,
    Optimizer: Role.OPTIMIZER,
    torch.optim.lr_scheduler.LRScheduler: Role.SCHEDULER,
    torch.amp.GradScaler: Role.SCALER,
    torch.distributions.Distribution: Role.DISTRIBUTION,
}
_CLASS_ROLES = {nn.Module: Role.MODULE_CLASS, Optimizer: Role.OPTIMIZER_CLASS, object: Role.CLASS}
_OPEN_BOOKS = (nn.Module, torch.distributions.Distribution)
"""The library classes whose attributes hold the user's tensors."""
_PLAIN_DATA = (list, dict, tuple, Tensor, int, float)
_MODULE_PLUMBING = frozenset(vars(nn.Module()))


def describe_stack(start: FrameType, refused: Save | None = None) -> list[FrameVariables]:
    """The user's frames, innermost first, out to the cell or script."""
    describer, found = _Describer(refused), []
    for frame in _joined_stack(start):
        code = frame.f_code
        if is_users_file(code.co_filename):
            own = describer.variables(locals_of(frame)) if code.co_flags & CO_OPTIMIZED else {}
            found.append(FrameVariables(code, own, describer.module_variables(frame.f_globals)))
            if code.co_qualname == "<module>":
                break
    describer.finish()
    return found


def _joined_stack(start: FrameType) -> Iterator[FrameType]:
    """This thread's frames, and then those of the thread that waits for it."""
    yield from frames_from(start)
    if waiting := log.waiting_call():
        yield from threads.stacks_of_others().get(waiting[1], ())


class _Describer:
    """Goes breadth first, so that it is the distant values which are cut off."""

    def __init__(self, refused: Save | None) -> None:
        self._refused = refused
        self._seen: dict[int, tuple[Any, Value]] = {}
        self._modules: dict[int, Variables] = {}
        self._pending: deque[tuple[dict[Any, Value], Iterable[tuple[Any, Any]]]] = deque()

    def variables(self, namespace: Mapping[str, Any]) -> Variables:
        found: Variables = {}
        self._pending.append((found, list(namespace.items())))
        return found

    def module_variables(self, namespace: dict[str, Any]) -> Variables:
        if id(namespace) not in self._modules:
            own = {name: value for name, value in namespace.copy().items() if _is_own(name)}
            self._modules[id(namespace)] = self.variables(own)
        return self._modules[id(namespace)]

    def finish(self) -> None:
        while self._pending and len(self._seen) < MOST_VALUES:
            described, members = self._pending.popleft()
            for key, member in members:
                if id(member) not in self._seen:
                    self._seen[id(member)] = member, self._describe(member)
                described[key] = self._seen[id(member)][1]

    def _describe(self, value: Any) -> Value:
        kind = type(value)
        if kind in (bool, int, float, type(None)) or (kind is str and len(value) < 100):
            return Constant(value)
        if issubclass(kind, Tensor):
            return _describe_tensor(value, self._refused)
        for base in (list, tuple, deque, dict):
            if issubclass(kind, base):
                container = Container(base, kind is not base, base.__len__(value))
                self._pending.append((container.items, items := _items(base, value)))
                container.is_bounded = base is deque and deque.maxlen.__get__(value) is not None
                if container.is_subclass:
                    container.fields = _fields(value, [key for key, _ in items])
                return container
        if function := _users_function(value):
            return self._describe_function(function, is_property=kind is property)
        return self._describe_instance(value)

    def _describe_function(self, function: FunctionType, *, is_property: bool) -> Function:
        enclosing = {}
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with suppress(ValueError):  # not yet bound
                enclosing[name] = cell.cell_contents
        outer = self.module_variables(function.__globals__)
        return Function(function.__code__, self.variables(enclosing), outer, is_property)

    def _describe_instance(self, value: Any) -> Instance:
        kind = type(value)
        if kind is ModuleType:
            module = Instance(Role.OTHER, str(vars(value).get("__name__")))
            if is_users_file(vars(value).get("__file__") or "<built-in>"):
                module.is_users = True
                module.attributes = self.module_variables(vars(value))
            return module
        if kind is FunctionType:
            return Instance(Role.LIBRARY_FUNCTION, value.__name__)
        if kind is np.ndarray:
            return Instance(Role.OTHER, kind.__name__, shared_bytes=_bytes_of(value))
        if kind in (MethodType, partial):
            stored = Instance(Role.OTHER, kind.__name__)
            self._pending.append((stored.attributes, [("__self__", _parts(value))]))
            return stored
        if issubclass(kind, type):
            instance = Instance(_role(value, _CLASS_ROLES), value.__name__)
            self._pending.append((instance.attributes, _class_state(vars(value).items()).items()))
            instance.lineage = self._lineage(value)
            return instance
        instance = Instance(_role(kind, _ROLES), kind.__name__)
        weights = list(_weights(value))
        instance.weights = frozenset(storages.memory_of(w) for w in weights if w.requires_grad)
        instance.has_frozen_weights = not all(weight.requires_grad for weight in weights)
        instance.is_read_only = getattr(vars(kind).get("__dataclass_params__"), "frozen", False)
        of_class = [member for base in reversed(kind.__mro__) for member in vars(base).items()]
        methods = {name: member for name, member in of_class if _users_function(member)}
        instance.lineage = self._lineage(kind) if methods else []
        # A class from a cell or a dataclass may have no method of the user's.
        instance.is_users = (
            bool(methods) or kind.__module__ == "__main__" or kind is SimpleNamespace
        )
        if instance.is_users or issubclass(kind, _OPEN_BOOKS):
            found = _class_state(of_class) | methods | _slots(value, of_class) | _attributes(value)
            self._pending.append((instance.attributes, found.items()))
        return instance

    def _lineage(self, kind: type) -> list[tuple[str, Variables]]:
        classes = ((base.__name__, _methods(base)) for base in kind.__mro__)
        return [(name, self.variables(methods)) for name, methods in classes if methods]


def _parts(stored: Any) -> list[Any]:
    """The function of a stored method such as `optimizer.step`, and the objects that it gets."""
    is_partial = type(stored) is partial
    return [stored.func, *stored.args] if is_partial else [stored.__func__, stored.__self__]


def _methods(kind: type) -> dict[str, Any]:
    return {name: member for name, member in vars(kind).items() if _users_function(member)}


def _class_state(members: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """What all the objects of a class share, such as a list in its body that they fill."""
    return {name: one for name, one in members if type(one) in _PLAIN_DATA and _is_own(name)}


def _slots(value: Any, of_class: list[tuple[str, Any]]) -> dict[str, Any]:
    found = {}
    for name, member in of_class:
        if type(member) is MemberDescriptorType and not name.startswith("__"):
            with suppress(AttributeError):  # not yet set
                found[name] = member.__get__(value)
    return found


def _is_own(name: object) -> bool:
    """Leaves out IPython's history, and what Python itself puts in a module."""
    return type(name) is str and not name.startswith("_") and name not in ("In", "Out")


def _role(kind: type, roles: Mapping[type, Role]) -> Role:
    return next((role for base, role in roles.items() if base in kind.__mro__), Role.OTHER)


def _describe_tensor(tensor: Tensor, refused: Save | None) -> TensorValue:
    real = storages.node_of(tensor)
    leaf = storages.memory_of(tensor) if real is None and tensor.requires_grad else None
    # A graph that no watched call made is of no concern, and would count as a hole in the record.
    node = graph.record([real])[0] if real is not None and graph.is_logged(real) else None
    address = tensors.address(tensor)
    shows_write = (
        refused is not None
        and address == refused.memory.address
        and fingerprints.overlap(tensors.region(tensor), refused.region)
    )
    storage = storages.known.get(address)
    writers = [write.call for write in (storage and storage.writes) or ()]
    memory = tensors.storage(tensor) if tensors.is_plain(tensor) and address else None
    shared = range(0) if memory is None or memory.resizable() else _bytes_of(memory)
    hooks = tensors.has_gradient_hooks(tensor), tensors.has_hooks_after_gradient(tensor)
    form = tensors.shape(tensor), tensor.dtype, tensors.base(tensor) is not tensor
    is_parameter = tensors.is_parameter(tensor)
    maker = storage.maker_of(tensor) if storage else None
    return TensorValue(node, leaf, *form, is_parameter, maker, shows_write, writers, shared, *hooks)


def _bytes_of(memory: Any) -> range:
    """Those of a storage, or of the whole array that this one is a part of."""
    if type(memory) is not np.ndarray:
        return range(memory.data_ptr(), memory.data_ptr() + memory.nbytes())
    whole = memory.base if type(memory.base) is np.ndarray else memory
    return range(whole.ctypes.data, whole.ctypes.data + whole.nbytes)


def _items(base: Any, container: Any) -> list[tuple[Any, Any]]:
    length = base.__len__(container)
    if base is dict:
        items = list(dict.items(container)) if length <= MOST_KEYS else []
        return [(key, item) for key, item in items if type(key) in (str, int)]
    if length <= 2 * ITEMS_PER_END:
        return list(enumerate(base.__iter__(container)))
    ends = chain(range(ITEMS_PER_END), range(length - ITEMS_PER_END, length))
    return [(index, base.__getitem__(container, index)) for index in ends]


def _fields(container: Any, keys: list[Any]) -> dict[str, Any]:
    kind = type(container)
    if type(names := getattr_static(kind, "_fields", None)) is tuple:
        return dict(zip(names, keys, strict=False))
    given = keys if getattr_static(kind, "__getattr__", None) else own_attributes(container)
    named = (key for key in keys if type(key) is str and key.isidentifier() and not iskeyword(key))
    return {key: key for key in named if key in given}


def _users_function(value: Any) -> FunctionType | None:
    """The function behind any decorators."""
    for _ in range(8):
        if type(value) in (staticmethod, classmethod, MethodType):
            value = value.__func__
        elif type(value) is property:
            value = value.fget
        elif type(value) is FunctionType and "__wrapped__" in vars(value):
            value = vars(value)["__wrapped__"]
        else:
            break
    is_users = type(value) is FunctionType and is_users_file(value.__code__.co_filename)
    return value if is_users else None


def own_attributes(value: Any) -> dict[str, Any]:
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        return {}


def _attributes(value: Any) -> dict[str, Any]:
    found = own_attributes(value)
    if issubclass(type(value), nn.Module) and found.keys() >= _MODULE_PLUMBING:
        found = {name: member for name, member in found.items() if name not in _MODULE_PLUMBING}
        for members in entrances.module_members(value):
            found.update(islice(members.items(), MOST_KEYS))
    return found


def _weights(value: Any) -> Iterator[Tensor]:
    if issubclass(type(value), Optimizer):
        attributes = own_attributes(value)
        for group in attributes.get("param_groups", ()):
            yield from group["params"]
        # A framework's wrapper keeps the real optimizer as an attribute.
        for inner in attributes.values():
            if issubclass(type(inner), Optimizer):
                for group in own_attributes(inner).get("param_groups", ()):
                    yield from group["params"]
    for module in entrances.modules_within(value) if issubclass(type(value), nn.Module) else ():
        parameters = entrances.module_members(module)[1]
        yield from (weight for weight in parameters.values() if weight is not None)
