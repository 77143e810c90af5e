"""What some code can get at, by the names that it and the functions which it uses mention.

It finds too much rather than too little, and so backs up `schedule`, which follows only the
calls that it understands.
"""

import ast
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from types import CodeType
from typing import NamedTuple

from gradwatch.diagnose.evidence.bindings import Bindings, Values
from gradwatch.trace.variables import Container, Function, Instance, Value

_USED_BY_PYTHON = (
    "__self__",
    "__call__",
    "__enter__",
    "__exit__",
    "__iter__",
    "__next__",
    "__getitem__",
)
_READING_ALL = ("locals", "globals", "vars")


class Reach(NamedTuple):
    values: set[Value]
    by_name: dict[str, list[Value | None]]
    """Each name that is mentioned, with the variables and attributes that have it."""

    def may_read(self, name: str) -> bool:
        return not self.by_name.keys().isdisjoint((name, *_READING_ALL))


def of(
    nodes: Iterable[ast.AST], bindings: Bindings, apart_from: Collection[CodeType] = ()
) -> Reach:
    found, names, opened = set[Value](), set[str](), set[int]()
    by_name = defaultdict[str, list[Value | None]](list)
    pending: list[Value | None] = []

    def mention(more: Iterable[str]) -> None:
        for name in {*more} - names:
            names.add(name)
            pending.extend(by_name[name])

    def open_up(*namespaces: Values) -> None:
        for namespace in (one for one in namespaces if id(one) not in opened):
            opened.add(id(namespace))
            for name, value in namespace.items():
                by_name[name].append(value)
                if name in names:
                    pending.append(value)

    mention((*_USED_BY_PYTHON, *_names_in_source(nodes)))
    open_up(bindings.own, bindings.outer)
    while pending:
        if (value := pending.pop()) is None or value in found:
            continue
        found.add(value)
        if isinstance(value, Container):
            pending += value.items.values()
        elif isinstance(value, Instance):
            open_up(value.attributes, *(methods for _, methods in value.lineage))
        elif isinstance(value, Function) and value.code not in apart_from:
            mention(_names_in_code(value.code))
            open_up(value.enclosing, value.module_variables)
    return Reach(found, {name: by_name[name] for name in names})


def _names_in_source(nodes: Iterable[ast.AST]) -> Iterator[str]:
    """Strings count, for `getattr`."""
    for node in (part for whole in nodes for part in ast.walk(whole)):
        match node:
            case ast.Name(name) | ast.Attribute(_, name) | ast.Constant(str() as name):
                yield name


def _names_in_code(code: CodeType) -> Iterator[str]:
    yield from (*code.co_names, *code.co_freevars)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in_code(constant)
        elif isinstance(constant, str):
            yield constant
