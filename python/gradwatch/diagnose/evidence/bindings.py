"""What the user's expressions stood for when the alarm was raised."""

import ast
from collections.abc import Collection, Iterator, Mapping
from itertools import dropwhile
from typing import NamedTuple

from gradwatch.diagnose.evidence.values import descendants, has_role, members, weights_of
from gradwatch.diagnose.source.flow import Path
from gradwatch.diagnose.source.syntax import Syntax, Tree, code_of, is_store
from gradwatch.trace.variables import (
    Constant,
    Container,
    Function,
    Instance,
    Role,
    Value,
)

MOST_CALL_DEPTH = 4
MOST_UNROLLED = 16
_CLASSES = Role.CLASS, Role.MODULE_CLASS, Role.OPTIMIZER_CLASS
Values = Mapping[str, Value | None]
"""A name that maps to None has a value that is not known."""


class Callee(NamedTuple):
    tree: Tree
    definition: ast.FunctionDef
    bindings: "Bindings"
    passed: dict[str, ast.expr]
    """The caller's expression for each parameter, a method's own object included."""

    @property
    def result(self) -> ast.expr | None:
        """What it returns, if it does so in one place only."""
        found = [node for node in ast.walk(self.definition) if isinstance(node, ast.Return)]
        return found[0].value if len(found) == 1 else None


class Bindings:
    """The variables that one function sees."""

    def __init__(self, syntax: Syntax, own: Values, outer: Values, depth: int = 0) -> None:
        self.syntax = syntax
        self.own = dict(own)
        self.outer = outer
        self.depth = depth
        self.covered: frozenset[Value] = frozenset()
        """The layers whose access a caller already counts."""
        self.literals: dict[str, object] = {}
        """The parameters that are the same at each run of the call which entered the function."""

    def copy(self) -> "Bindings":
        copy = Bindings(self.syntax, self.own, self.outer, self.depth)
        copy.literals = self.literals
        return copy

    def everything(self, only: Collection[str] | None = None) -> Iterator[tuple[Path, Value]]:
        names = {**self.own, **{k: v for k, v in self.outer.items() if k not in self.own}}
        return descendants(
            [((n,), value) for n, value in names.items() if only is None or n in only]
        )

    def at(self, path: Path) -> Value | None:
        try:
            return self.evaluate(ast.parse("".join(path), mode="eval").body)
        except SyntaxError:  # a layer's name, such as `net.2.bias`
            return None

    def can_assign(self, path: Path) -> bool:
        owner = self.at(path[:-1]) if path[1:] else None
        if isinstance(owner, Container):
            return owner.kind is not tuple
        return not (isinstance(owner, Instance) and owner.is_read_only)

    def nearest(self, path: Path) -> Value | None:
        """The value of the path, or else of what holds it."""
        return next(filter(None, (self.at(path[:end]) for end in range(len(path), 0, -1))), None)

    def evaluate(self, node: ast.AST | None) -> Value | None:
        match node:
            case ast.Name(name):
                return self.own[name] if name in self.own else self.outer.get(name)
            case ast.Constant(int() | float() | str() | None as literal):
                return Constant(literal)
            case ast.UnaryOp(ast.USub(), ast.Constant(int() as number)):
                return Constant(-number)
            case ast.Attribute(holder, name):
                value = self.evaluate(holder)
                if isinstance(value, Container):
                    return value.items.get(value.fields.get(name))
                if getter := self.getter(value, name):
                    return getter.bindings.evaluate(getter.result)
                return _attribute(value, name) if isinstance(value, Instance) else None
            case ast.Call() if callee := self.callee(node):
                is_bare = isinstance(next(iter(code_of(callee.definition)), None), ast.Return)
                return callee.bindings.evaluate(callee.result) if is_bare else None
            case ast.Subscript(holder, key):
                return _item(self.evaluate(holder), self.evaluate(key))
            case ast.Tuple(parts) | ast.List(parts):
                return _sequence([self.evaluate(part) for part in parts])
        return None

    def decides(self, test: ast.expr) -> bool | None:
        """The likely outcome of a test on a callee's flag, or of one that a model is there."""
        match test:
            case ast.UnaryOp(ast.Not(), inner):
                return None if (found := self.decides(inner)) is None else not found
            case ast.Compare(left, [ast.Is() | ast.IsNot() as op], [ast.Constant(None)]):
                return isinstance(op, ast.IsNot) if weights_of(self.evaluate(left)) else None
            case ast.Name(name) if name in self.literals:
                return bool(self.literals[name])
        return None

    def getter(self, owner: Value | None, name: str) -> Callee | None:
        """If that attribute is a property."""
        member = owner.attributes.get(name) if isinstance(owner, Instance) else None
        is_property = isinstance(member, Function) and member.is_property
        return self.method(owner, member) if is_property else None

    def method(self, owner: Value | None, function: Value | None) -> Callee | None:
        match self._enter(function):
            case tree, ast.FunctionDef(args=ast.arguments(args=[own, *_])) as definition, inner:
                inner.own[own.arg] = owner
                return Callee(tree, definition, inner, {})
        return None

    def within(self, node: ast.AST) -> Iterator[Value]:
        """The values of the outermost references in an expression."""
        if value := self.evaluate(node):
            yield value
        else:
            for child in ast.iter_child_nodes(node):
                yield from self.within(child)

    def elements(self, node: ast.expr) -> list[Value | None] | None:
        """What a loop over the expression goes through. A module stands for all its weights."""
        match node:
            case ast.Call(ast.Attribute(holder, "parameters")):
                return [self.evaluate(holder)]
            case ast.Call(ast.Attribute(holder, "named_parameters")):
                return [_sequence([None, self.evaluate(holder)])]
            case ast.Call(ast.Attribute(holder, "values")):
                return [value for _, value in self._entries(holder)] or None
            case ast.Call(ast.Attribute(holder, "items")):
                return [_sequence([Constant(k), v]) for k, v in self._entries(holder)] or None
            case ast.Call(ast.Name("enumerate"), [holder], keywords):
                values = enumerate(self.elements(holder) or ())
                return [
                    _sequence([None if keywords else Constant(k), v]) for k, v in values
                ] or None
            case ast.Call(ast.Name("zip"), columns):
                found = [self.elements(column) or [] for column in columns]
                rows = range(max(map(len, found), default=0))
                return [
                    _sequence([c[i] if i < len(c) else None for c in found]) for i in rows
                ] or None
        is_dict = getattr(self.evaluate(node), "kind", None) is dict
        return [Constant(key) if is_dict else value for key, value in self._entries(node)] or None

    def _entries(self, node: ast.expr) -> list[tuple[int | str, Value | None]]:
        """Those of a short collection, or of a list of layers."""
        value, found = self.evaluate(node), list[tuple[int | str, Value | None]]()
        if isinstance(value, Container) and value.length <= MOST_UNROLLED:
            keys = value.items if value.kind is dict else range(value.length)
            found += ((key, value.items.get(key)) for key in keys)
        elif isinstance(value, Instance) and value.name in ("ModuleList", "Sequential"):
            found += enumerate(one for _, one in members(value) if has_role(one, Role.MODULE))
        return found if len(found) <= MOST_UNROLLED else []

    def bind(self, target: ast.AST, value: Value | None) -> None:
        if isinstance(target, ast.Name):
            self.own[target.id] = value
        elif isinstance(target, ast.Tuple | ast.List):
            for index, part in enumerate(target.elts):
                self.bind(part, _item(value, Constant(index)))

    def callee(self, call: ast.Call) -> Callee | None:
        """The user's function that the call runs, with its arguments in place."""
        function, receiver = self.evaluate(call.func), None
        arguments = call.args
        if inherited := self._inherited(call):
            function, (receiver, *arguments) = inherited
        elif isinstance(function, Instance):
            attributes, receiver = function.attributes, call.func
            function = attributes.get("__call__") or attributes.get("forward")
        elif isinstance(call.func, ast.Attribute):
            receiver = call.func.value
        found = self._enter(function)
        if found is None:
            return None
        tree, definition, bindings = found
        decorators = {tree.text(decorator) for decorator in definition.decorator_list}
        in_class = isinstance(tree.parents.get(definition), ast.ClassDef)
        is_unbound = (
            has_role(self.evaluate(receiver), *_CLASSES) and "classmethod" not in decorators
        )
        receiver = None if is_unbound or not in_class or "staticmethod" in decorators else receiver
        names = [
            parameter.arg for parameter in (*definition.args.posonlyargs, *definition.args.args)
        ]
        passed = dict(zip(names, filter(None, (receiver, *arguments)), strict=False))
        passed.update((given.arg, given.value) for given in call.keywords if given.arg)
        if any(isinstance(argument, ast.Starred) for argument in call.args):
            passed = {name: value for name, value in passed.items() if value is receiver}
        bindings.own.update((name, self.evaluate(value)) for name, value in passed.items())
        bindings.literals = _literals(definition, call, passed)
        return Callee(tree, definition, bindings, passed)

    def _inherited(self, call: ast.Call) -> tuple[Value, list[ast.expr]] | None:
        """The method of `super().step(x)` or `Base.step(self, x)`, and all its arguments."""
        match call:
            case ast.Call(ast.Attribute(ast.Call(ast.Name("super"), given), name), arguments):
                implied = ast.Name("__class__"), ast.Name(next(iter(self.own), ""))
                (start, own), skipped = given if len(given) == 2 else implied, 1
            case ast.Call(ast.Attribute(ast.Name() as start, name), [own, *arguments]):
                skipped = 0
            case _:
                return None
        kind, owner = self.evaluate(start), self.evaluate(own)
        if not (has_role(kind, *_CLASSES) and isinstance(owner, Instance)):
            return None
        bases = dropwhile(lambda base: base[0] != getattr(kind, "name", None), owner.lineage)
        found = (methods[name] for _, methods in [*bases][skipped:] if name in methods)
        return next(((method, [own, *arguments]) for method in found), None)

    def _enter(self, function: Value | None) -> "tuple[Tree, ast.FunctionDef, Bindings] | None":
        if not isinstance(function, Function) or self.depth >= MOST_CALL_DEPTH:
            return None
        found = self.syntax.definition(function.code)
        own = dict.fromkeys((*function.code.co_varnames, *function.code.co_cellvars))
        outer: Values = function.module_variables | function.enclosing
        inner = Bindings(self.syntax, own, outer, self.depth + 1)
        inner.covered = self.covered
        return found and (*found, inner)


def _literals(
    definition: ast.FunctionDef, call: ast.Call, passed: dict[str, ast.expr]
) -> dict[str, object]:
    own = definition.args
    pairs = (
        *zip((*own.posonlyargs, *own.args)[::-1], own.defaults[::-1], strict=False),
        *zip(own.kwonlyargs, own.kw_defaults, strict=True),
    )
    is_spread = any(isinstance(one, ast.Starred) for one in call.args)
    is_spread |= any(one.arg is None for one in call.keywords)
    given = {parameter.arg: default for parameter, default in pairs if not is_spread} | passed
    bound = {
        node.id for node in ast.walk(definition) if isinstance(node, ast.Name) and is_store(node)
    }
    constants = ((name, one) for name, one in given.items() if name not in bound)
    return {name: one.value for name, one in constants if isinstance(one, ast.Constant)}


def _attribute(owner: Instance, name: str) -> Value | None:
    """A class has its methods in its lineage alone."""
    namespaces = (owner.attributes, *(methods for _, methods in owner.lineage))
    return next((found[name] for found in namespaces if name in found), None)


def _sequence(items: list[Value | None]) -> Container:
    return Container(tuple, False, len(items), {i: item for i, item in enumerate(items) if item})


def _item(holder: Value | None, key: Value | None) -> Value | None:
    if not isinstance(key, Constant):
        return None
    if isinstance(holder, Instance):
        return holder.attributes.get(str(key.value))
    if not isinstance(holder, Container):
        return None
    from_end = holder.kind is not dict and isinstance(key.value, int) and key.value < 0
    return holder.items.get(holder.length + int(key.value or 0) if from_end else key.value)
