"""Which variables a statement reads and changes."""

import ast
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

Path = tuple[str, ...]
"""A variable with its attributes and keys: `("self", ".states", "[0]")`."""

_GROWING = {"append", "extend", "insert", "appendleft", "update", "setdefault"}
HOOKING = {"register_hook", "retain_grad"}
_CHANGING = _GROWING | HOOKING | {"pop", "popleft", "clear", "remove", "reverse"}
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def path_of(node: ast.AST) -> Path | None:
    """None unless the expression is a reference whose keys are all literals."""
    match node:
        case ast.Name(name):
            return (name,)
        case ast.Attribute(value, name) if holder := path_of(value):
            return (*holder, f".{name}")
        case ast.Subscript(value, ast.Constant(key)) if holder := path_of(value):
            return (*holder, f"[{key!r}]")
    return None


def holder_of(node: ast.AST) -> Path | None:
    """The longest path that a reference starts with: `states` for `states[i].h`."""
    while not path_of(node) and isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return path_of(node)


def name_of(path: Path) -> str:
    """That of its last variable or attribute."""
    return path[-1].lstrip(".")


def is_within(path: Path, others: Iterable[Path]) -> bool:
    return any(path[: len(other)] == other for other in others)


def overlap(these: Iterable[Path], those: Iterable[Path]) -> set[Path]:
    """Those of `these` that hold one of `those`, or lie within one."""
    those = list(those)
    return {one for one in these if any(one[: len(o)] == o[: len(one)] for o in those)}


def grown_by(call: ast.AST) -> ast.expr | None:
    """The collection that a call such as `terms.append(x)` adds to."""
    match call:
        case ast.Call(ast.Attribute(holder, name)) if name in _GROWING:
            return holder
    return None


@dataclass
class Access:
    reads: set[Path] = field(default_factory=set)
    """What it reads before giving it a value itself."""
    binds: set[Path] = field(default_factory=set)
    """What it is sure to give a new value."""
    changes: set[Path] = field(default_factory=set)
    """What it may give a new value, or change in place."""

    def then(self, later: "Access", *, is_certain: bool = True) -> None:
        self.reads |= {path for path in later.reads if not is_within(path, self.binds)}
        self.changes |= later.changes
        if is_certain:
            self.binds |= later.binds


def access(
    nodes: Iterable[ast.AST],
    within_call: Callable[[ast.Call], Access | None] = lambda _: None,
    on_items: Callable[[ast.expr, ast.expr, Access], Access] = lambda *_: Access(),
) -> Access:
    """Of nodes that run in this order.

    `within_call` tells what a known function does besides, and `on_items` what the body of a loop
    does to the objects that it goes through.
    """
    found = Access()

    def apart(*inner: ast.AST) -> Access:
        return access(inner, within_call, on_items)

    def visit(node: ast.AST | None) -> None:
        match node:
            case None | ast.Constant():
                pass
            case ast.Name() | ast.Attribute() | ast.Subscript() if holder := holder_of(node):
                visit_reference(node, holder)
            case ast.Assign([ast.Name() | ast.Attribute() | ast.Subscript() as target], value) if (
                _is_extended(target, value)
            ):
                visit(ast.AugAssign(target, ast.Add(), value))
            case ast.Assign(targets, value):
                found.then(apart(value, *targets))
            case ast.NamedExpr(target, value):
                found.then(apart(value, target))
            case ast.AugAssign(target, _, value):
                changed = {holder_of(target) or ()}
                found.then(Access(changed | apart(target).reads))
                visit(value)
                found.then(Access(changes=changed))
            case ast.For(target, items, body, orelse):
                visit(items)
                turn, inner = apart(target), apart(*body, *orelse)
                turn.then(inner)
                found.then(on_items(target, items, inner))
                found.then(turn, is_certain=False)
            case ast.If(test, body, orelse) | ast.While(test, body, orelse):
                visit(test)
                first, second = apart(*body), apart(*orelse)
                both = first.reads | second.reads, first.binds & second.binds
                found.then(Access(*both, first.changes | second.changes))
            case ast.FunctionDef(name) | ast.ClassDef(name):
                found.then(Access(set(), {(name,)}, {(name,)}))
            case _ if isinstance(node, _COMPREHENSIONS):
                loops = [
                    part for one in node.generators for part in (one.iter, one.target, *one.ifs)
                ]
                result = apart(*(n for n in ast.iter_child_nodes(node) if isinstance(n, ast.expr)))
                inner = apart(*loops)
                inner.then(result)
                for one in node.generators:
                    found.then(on_items(one.target, one.iter, result))
                own = apart(*(one.target for one in node.generators)).changes
                found.then(Access(inner.reads, set(), inner.changes - own))
            case _:
                for child in ast.iter_child_nodes(node):
                    visit(child)
                if isinstance(node, ast.Call):
                    found.then(within_call(node) or _changed_by_method(node))

    def visit_reference(node: ast.Name | ast.Attribute | ast.Subscript, holder: Path) -> None:
        part: ast.AST = node
        while isinstance(part, ast.Attribute | ast.Subscript):
            visit(getattr(part, "slice", None))
            part = part.value
        if isinstance(node.ctx, ast.Load):
            found.then(Access({holder}))
        elif path_of(node):
            found.then(Access(set(), {holder}, {holder}))
        else:
            found.then(Access({holder}, set(), {holder}))

    for node in nodes:
        visit(node)
    return found


def _is_extended(target: ast.expr, value: ast.expr) -> bool:
    """`terms = terms + [x]` and `terms = [*terms, x]` grow a list just as `+=` does."""
    match value:
        case ast.BinOp(old, ast.Add(), ast.List() | ast.Tuple()) | ast.List([ast.Starred(old), *_]):
            return path_of(old) is not None and path_of(old) == path_of(target)
    return False


def _changed_by_method(call: ast.Call) -> Access:
    """By its name, which is all there is to go by for a list's or a tensor's."""
    match call.func:
        case ast.Attribute(receiver, name) if holder := holder_of(receiver):
            in_place = name.endswith("_") and name != "requires_grad_" and holder[0] != "torch"
            if name in _CHANGING or (in_place and holder[-1] != ".init"):
                return Access({holder}, set(), {holder})
    return Access()
