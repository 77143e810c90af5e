"""The user's variables as they stood when an alarm was raised, as plain data.

They tell which optimizer `self.opts[i]` is, and which names hold an old graph.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from types import CodeType
from typing import Any

from gradwatch.trace.model import Call, Memory, Node


@dataclass(slots=True, eq=False)
class TensorValue:
    node: Node | None
    leaf: Memory | None
    """Its memory, if it is a leaf that requires grad."""
    shape: tuple[int, ...]
    dtype: Any
    is_view: bool
    is_parameter: bool
    maker: Call | None
    """The call that returned it."""
    shows_write: bool
    """It shares an element with the tensor of a write that PyTorch refused."""
    writers: list[Call]
    """The latest calls that wrote to its memory, by whatever name."""
    shared_bytes: range
    """Where its memory lies, if NumPy may reach it too."""
    has_hooks: bool
    may_step_in_backward: bool


@dataclass(slots=True, eq=False)
class Constant:
    value: bool | int | float | str | None


@dataclass(slots=True, eq=False)
class Container:
    """A list, tuple, deque or dict. Of a long one, only both ends are kept."""

    kind: type
    is_subclass: bool
    length: int
    items: dict[Any, Value] = field(default_factory=dict)
    fields: dict[str, Any] = field(default_factory=dict)
    """The key of each item that is also an attribute, as in a named tuple or a model's output."""
    is_bounded: bool = False
    """It is a deque with a `maxlen`."""


@dataclass(slots=True, eq=False)
class Function:
    """A function in the user's own code."""

    code: CodeType
    enclosing: Variables = field(default_factory=dict)
    module_variables: Variables = field(default_factory=dict)
    is_property: bool = False


class Role(Enum):
    MODULE = auto()
    OPTIMIZER = auto()
    SCHEDULER = auto()
    SCALER = auto()
    DISTRIBUTION = auto()
    MODULE_CLASS = auto()
    OPTIMIZER_CLASS = auto()
    CLASS = auto()
    LIBRARY_FUNCTION = auto()
    OTHER = auto()


@dataclass(slots=True, eq=False)
class Instance:
    """Any other object. `attributes` includes its methods, where those are the user's."""

    role: Role
    name: str
    """That of its class, or its own if it is a class, a function or a Python module."""
    weights: frozenset[Memory] = frozenset()
    """The parameters of a module or an optimizer that require grad."""
    has_frozen_weights: bool = False
    is_users: bool = False
    is_read_only: bool = False
    """As a frozen dataclass is."""
    shared_bytes: range = range(0)
    """Where the memory of a NumPy array lies."""
    attributes: Variables = field(default_factory=dict)
    lineage: list[tuple[str, Variables]] = field(default_factory=list)
    """The name and the methods of each of the user's classes that it is of, nearest first."""


Value = TensorValue | Constant | Container | Function | Instance
Variables = dict[str, Value]


@dataclass(slots=True, eq=False)
class FrameVariables:
    code: CodeType
    local_variables: Variables
    module_variables: Variables


def values_in(frames: Iterable[FrameVariables]) -> list[Value]:
    """Those of the variables, and all that they hold."""
    scopes = [one for frame in frames for one in (frame.local_variables, frame.module_variables)]
    values = [*dict.fromkeys(value for scope in scopes for value in scope.values())]
    seen = set(values)
    for value in values:
        if isinstance(value, Container | Instance):
            members = value.items if isinstance(value, Container) else value.attributes
            values += (new := [one for one in dict.fromkeys(members.values()) if one not in seen])
            seen.update(new)
    return values
