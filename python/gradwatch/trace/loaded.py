"""What this process has loaded from a file. Nothing here runs any code of the user's."""

import sys
from collections.abc import Iterator, Mapping
from functools import cached_property
from types import CodeType, FunctionType, ModuleType
from typing import Any

_MOST_DEPTH = 8
_WRAPPED = {
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    cached_property: ("func",),
}


def modules() -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Each module's file and variables."""
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            variables = object.__getattribute__(module, "__dict__")  # a lazy one stays unloaded
            if type(filename := variables.get("__file__")) is str:
                yield filename, variables


def functions(variables: Mapping[str, Any]) -> Iterator[tuple[str, CodeType]]:
    """The code that a module's own functions and methods have now, by qualified name."""
    seen: set[int] = set()

    def within(value: Any, owner: str, depth: int) -> Iterator[tuple[str, CodeType]]:
        if id(value) in seen or depth > _MOST_DEPTH:
            return
        seen.add(id(value))
        inner = [getattr(value, name) for name in _WRAPPED.get(type(value), ())]
        if type(value) is FunctionType:
            inner = [vars(value).get("__wrapped__")]
            if value.__code__.co_filename == variables["__file__"]:
                yield _name(value.__code__, owner), value.__code__
        elif issubclass(type(value), type) and vars(value).get("__module__") == module_name:
            inner, owner = list(vars(value).values()), value.__qualname__
        for member in inner:
            yield from within(member, owner, depth + 1)

    module_name = variables.get("__name__")
    for value in list(variables.values()):
        yield from within(value, "", 0)


def _name(code: CodeType, owner: str) -> str:
    """A method that `%autoreload` has replaced does not know its own class."""
    is_replaced = owner and code.co_qualname == f"__autoreload_class__.{code.co_name}"
    return f"{owner}.{code.co_name}" if is_replaced else code.co_qualname
