"""Whether Python numbers or arrays went from one call into another, as far as the source tells.

No call into PyTorch shows that. Names are followed through assignments, appends and returns, from
the function that took the values out to the one that put them into a tensor again.
"""

import ast
from collections.abc import Iterator

from gradwatch.diagnose.source.syntax import TELL_NO_VALUES, Function, Syntax, Tree, start_of
from gradwatch.trace.model import Call
from gradwatch.trace.sources import Site

_STORING = frozenset(("append", "appendleft", "extend", "insert", "add", "update"))


def carries(syntax: Syntax, source: Call, user: Call) -> bool:
    out, back = (syntax.sites.user_stack(call)[::-1] for call in (source, user))
    if not (out and back):
        return False
    depth = 0
    while depth < min(len(out), len(back)) - 1 and _is_same(out[depth], back[depth]):
        depth += 1
    flow = _Flow()
    for site in out[:depth:-1]:
        flow.leave_function(syntax, site)
    flow.go_between(syntax, out[depth], back[depth])
    for outer, inner in zip(back[depth:], back[depth + 1 :], strict=False):
        flow.enter_function(syntax, outer, inner)
    found = syntax.at(back[-1])
    return found is not None and flow.is_in(_whole(*found))


def _is_same(one: Site, other: Site) -> bool:
    return (one.source, one.span) == (other.source, other.span)


def _whole(tree: Tree, node: ast.AST) -> ast.AST:
    """The target of an item assignment stands for the statement."""
    is_target = isinstance(getattr(node, "ctx", None), ast.Store)
    return tree.statement(node) if is_target else node


class _Flow:
    def __init__(self) -> None:
        self._names: set[str] = set()
        """Variables, and with a leading dot attributes, which other functions see too."""
        self._values: set[ast.AST] = set()
        self._is_returned = True
        self._returned_parts: set[int] | None = None
        """Of a tuple, if not all."""

    def leave_function(self, syntax: Syntax, site: Site) -> None:
        steps = self._start(syntax, site)
        self._is_returned, parts = False, None
        for step in steps:
            self._run(step)
            if isinstance(step, ast.Return | ast.Yield) and self.is_in(step):
                self._is_returned = True
                if isinstance(step.value, ast.Tuple):
                    parts = {at for at, one in enumerate(step.value.elts) if self.is_in(one)}
        self._is_returned |= site.function.startswith("<")  # a lambda or a comprehension
        self._returned_parts = parts
        self._names = {name for name in self._names if name.startswith(".")}

    def go_between(self, syntax: Syntax, start: Site, end: Site) -> None:
        steps = self._start(syntax, start)
        tree = syntax.tree(end.source)
        last = tree.statement_at(end)
        before = list(_before(tree, last)) if last else []
        if start.source is end.source and start.span[0] <= end.span[1]:
            steps = [step for step in steps if step in before]
        else:  # in a later turn of a loop, or another cell
            steps += before
        for step in steps:
            self._run(step)

    def enter_function(self, syntax: Syntax, call: Site, site: Site) -> None:
        found, tree = syntax.at(call), syntax.tree(site.source)
        last = tree.statement_at(site)
        if site.function.startswith("<") or not (found and last):
            return
        home = tree.function(last)
        given = self._given(found[1], home) if isinstance(home, Function) else set()
        self._names = given | {name for name in self._names if name.startswith(".")}
        for step in _before(tree, last):
            self._run(step)

    def is_in(self, node: ast.AST) -> bool:
        match node:
            case _ if node in self._values:
                return True
            case ast.Name(name):
                return name in self._names
            case ast.Attribute(attr=name) if name in TELL_NO_VALUES:
                return False
            case ast.Attribute(attr=name) if f".{name}" in self._names:
                return True
            case ast.Call(func=ast.Name("len")):
                return False
            case ast.Subscript(ast.Name(name), ast.Constant(str(key))) if (
                f"{name}[{key}]" in self._names
            ):
                return True
        return any(map(self.is_in, ast.iter_child_nodes(node)))

    def _start(self, syntax: Syntax, site: Site) -> list[ast.AST]:
        """Take the expression there as carrying the values, and list what runs from there on."""
        tree, found = syntax.tree(site.source), syntax.at(site)
        first = tree.statement_at(site)
        if first is None:
            return []
        if found and self._is_returned:
            target = tree.assigned(found[1])
            if self._returned_parts is not None and isinstance(target, ast.Tuple):
                for at, part in enumerate(target.elts):
                    self._bind(part, at in self._returned_parts)
                return [step for step in _steps(tree, first) if start_of(step) > start_of(first)]
            self._values.add(found[1])
        return [step for step in _steps(tree, first) if start_of(step) >= start_of(first)]

    def _given(self, call: ast.AST, function: Function) -> set[str]:
        names = [one.arg for one in (*function.args.posonlyargs, *function.args.args)]
        names = names[1:] if names[:1] in (["self"], ["cls"], ["ctx"]) else names
        if not isinstance(call, ast.Call):
            return set()
        given = [*zip(names, call.args, strict=False), *((k.arg, k.value) for k in call.keywords)]
        return {name for name, value in given if name and self.is_in(value)}

    def _run(self, step: ast.AST) -> None:
        match step:
            case ast.Assign([ast.Tuple(parts)], ast.Tuple(values)) if len(parts) == len(values):
                for part, is_in in zip(parts, list(map(self.is_in, values)), strict=True):
                    self._bind(part, is_in)
            case ast.Assign(targets, value):
                is_in = self.is_in(value)
                for target in targets:
                    self._bind(target, is_in)
            case ast.For(target, value):
                self._bind(target, self.is_in(value))
            case ast.AugAssign(target, value=value) if self.is_in(value):
                self._bind(target, True)
            case ast.Expr(ast.Call(ast.Attribute(holder, method), arguments)):
                if method in _STORING and any(map(self.is_in, arguments)):
                    self._bind(holder, True)

    def _bind(self, target: ast.expr, is_in: bool) -> None:
        match target:
            case ast.Name(name):
                self._names.add(name) if is_in else self._names.discard(name)
            case ast.Tuple(parts) | ast.List(parts):
                for part in parts:
                    self._bind(part, is_in)
            case ast.Attribute(attr=name) if is_in:
                self._names.add(f".{name}")
            case ast.Subscript(ast.Name(name), ast.Constant(str(key))) if is_in:
                self._names.add(f"{name}[{key}]")
            case ast.Subscript(holder) | ast.Starred(holder) if is_in:
                self._bind(holder, True)


def _steps(tree: Tree, inside: ast.stmt) -> list[ast.stmt | ast.Yield]:
    """The statements of the function that this one is in, from top to bottom."""
    home = tree.function(inside)
    own = (node for node in ast.walk(home) if isinstance(node, ast.stmt | ast.Yield))
    return sorted((one for one in own if tree.function(one) is home), key=start_of)


def _before(tree: Tree, last: ast.stmt) -> Iterator[ast.AST]:
    return (step for step in _steps(tree, last) if start_of(step) < start_of(last))
