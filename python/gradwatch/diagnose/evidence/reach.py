"""What some code can get at, by the names that it and the functions which it uses mention.

It finds too much rather than too little, and so backs up `schedule`, which follows only the
calls that it understands. An attribute's name has its dot, as in a `Path`. A string may be either
kind of name, for `getattr` and `globals()`.
"""

import ast
import dis
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

from gradwatch.diagnose.evidence.bindings import Bindings, Values
from gradwatch.diagnose.source.flow import Path
from gradwatch.trace.variables import Container, Function, Instance, Value

_USED_BY_PYTHON = ("self", "call", "enter", "exit", "iter", "next", "getitem")
_READING_ALL = ("locals", "globals", "vars")


class Reach(NamedTuple):
    values: set[Value]
    by_name: dict[str, list[Value | None]]
    """Each name that is mentioned, with the variables or attributes that have it."""

    def may_read(self, path: Path) -> bool:
        names = [part for part in path if not part.startswith("[")][-1:]
        return not self.by_name.keys().isdisjoint((*names, *_READING_ALL))


def of(
    nodes: Iterable[ast.AST], bindings: Bindings, apart_from: Collection[CodeType] = ()
) -> Reach:
    found, names, opened = set[Value](), set[str](), set[tuple[str, int]]()
    by_name = defaultdict[str, list[Value | None]](list)
    pending: list[Value | None] = []

    def mention(more: Iterable[str]) -> None:
        for name in {*more} - names:
            names.add(name)
            pending.extend(by_name[name])

    def open_up(dot: str, *namespaces: Values) -> None:
        for namespace in (one for one in namespaces if (dot, id(one)) not in opened):
            opened.add((dot, id(namespace)))
            for name, value in namespace.items():
                by_name[key := f"{dot}{name}"].append(value)
                if key in names:
                    pending.append(value)

    mention((*(f".__{name}__" for name in _USED_BY_PYTHON), *_names_in_source(nodes)))
    open_up("", bindings.own, bindings.outer)
    while pending:
        if (value := pending.pop()) is None or value in found:
            continue
        found.add(value)
        if isinstance(value, Container):
            pending += value.items.values()
        elif isinstance(value, Instance):
            open_up(".", value.attributes, *(methods for _, methods in value.lineage))
        elif isinstance(value, Function) and value.code not in apart_from:
            mention(_names_in_code(value.code))
            open_up("", value.enclosing, value.module_variables)
    return Reach(found, {name: by_name[name] for name in names})


def _names_in_source(nodes: Iterable[ast.AST]) -> Iterator[str]:
    for node in (part for whole in nodes for part in ast.walk(whole)):
        match node:
            case ast.Name(name):
                yield name
            case ast.Attribute(_, name):
                yield f".{name}"
            case ast.Constant(str() as text):
                yield from (text, f".{text}")


@lru_cache
def _names_in_code(code: CodeType) -> frozenset[str]:
    steps = [step for step in dis.get_instructions(code) if step.opcode in dis.hasname]
    found = {f".{s.argval}" if s.opname.endswith(("ATTR", "METHOD")) else s.argval for s in steps}
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            found |= _names_in_code(constant)
        elif isinstance(constant, str):
            found |= {constant, f".{constant}"}
    return frozenset((*found, *code.co_freevars))
