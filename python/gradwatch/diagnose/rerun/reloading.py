"""Which imported modules must be reloaded after an edit, and which of their names it outdates."""

import ast
import linecache
import os
import sys
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from importlib.util import resolve_name
from types import ModuleType

from gradwatch.diagnose.rerun.dataflow import closure, providers_first
from gradwatch.diagnose.rerun.effects import Kind, TopStatement, statements
from gradwatch.trace.frames import is_users_file


def users_modules() -> dict[str, str]:
    """The file of each of the user's own modules that the program has imported."""
    found = {}
    for name, module in list(sys.modules.items()):
        # A lazy module would import something on being asked for an attribute.
        path = vars(module).get("__file__") if type(module) is ModuleType else None
        is_source = isinstance(path, str) and os.path.isabs(path) and path.endswith(".py")
        if is_source and name != "__main__" and is_users_file(path):
            found[name] = os.path.abspath(str(path))
    return found


def parse(text: str, package: str = "") -> list[TopStatement]:
    """The statements, with each import's module by its full name, and each `*` spelled out."""
    return [one for found in _statements(text) for one in _spelled_out(replace(found), package)]


@cache
def _statements(text: str) -> list[TopStatement]:
    try:
        with warnings.catch_warnings(action="ignore"):  # the user has seen them once
            return list(statements(ast.parse(text).body))
    except SyntaxError:
        return []


def _spelled_out(statement: TopStatement, package: str) -> list[TopStatement]:
    if statement.module.startswith(".") and package:
        with suppress(ImportError):
            statement.module = resolve_name(statement.module, package)
    if f"{statement.module}.{statement.member}" in sys.modules:
        return [replace(statement, module=f"{statement.module}.{statement.member}", member=None)]
    if statement.member == "*":
        names = getattr(sys.modules.get(statement.module), "__dict__", ())
        return [replace(statement, binds={n}, member=n) for n in names if not n.startswith("_")]
    return [statement]


def changed(before: list[TopStatement], after: list[TopStatement]) -> set[TopStatement]:
    old = {statement.text for statement in before}
    return {statement for statement in after if statement.text not in old}


class Reloading:
    def __init__(self, edited: Mapping[str, str]) -> None:
        """`edited` is the new text of each edited file."""
        self.files = users_modules()
        self._edited = {name: edited[path] for name, path in self.files.items() if path in edited}
        self._outdated: dict[str, set[str]] = {}
        texts = self.files.items() if self._edited else ()
        parsed = {name: self._parse(name, "".join(linecache.getlines(f))) for name, f in texts}
        imports = {name: {one.module for one in found} for name, found in parsed.items()}
        affected = closure(self._edited, lambda name: (n for n in imports if name in imports[n]))
        self.modules = providers_first(sorted(affected), lambda n: sorted(imports[n] & affected))
        """Those that were edited and those that import from them, in the order to reload."""
        for name in self.modules:
            self._outdated[name] = self._outdated_names(name, parsed[name])

    def is_edited(self, module: str) -> bool:
        return module in self._edited

    def outdates(self, statement: TopStatement) -> bool:
        """Whether what was made from this import before the reload holds the old code."""
        if statement.member is None:
            inside = f"{statement.module}."
            return any(f"{name}.".startswith(inside) for name in self._outdated)
        return statement.member in self._outdated.get(statement.module, ())

    def _outdated_names(self, module: str, before: list[TopStatement]) -> set[str]:
        after = self._parse(module, self._edited[module]) if module in self._edited else before
        outdated = changed(before, after)
        outdated |= {one for one in after if self.outdates(one) or is_tied_to_its_run(one)}
        inputs = {one: one.effects.reads | one.when_called.reads for one in after}
        return closure(
            (name for one in outdated for name in one.binds),
            lambda name: (made for one in after if name in inputs[one] for made in one.binds),
        )

    @staticmethod
    def _parse(module: str, text: str) -> list[TopStatement]:
        return parse(text, sys.modules[module].__package__ or "")


def is_tied_to_its_run(statement: TopStatement) -> bool:
    """Whether running it again outdates what it had bound, even if nothing was edited.

    A class that names itself, as in `super(Net, self)`, would find its successor.
    """
    return statement.kind is Kind.OTHER or bool(statement.binds & statement.when_used.reads)
