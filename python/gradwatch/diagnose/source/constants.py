"""Reading from the source whether a variable may hold a number or None, and not yet a tensor."""

import ast
from collections.abc import Iterator

from gradwatch.diagnose.source.syntax import Tree, is_after, names_in, paired


def constant_in(tree: Tree, use: ast.expr) -> ast.Constant | None:
    """As a running product has in its first turn, or an argument that was left out."""
    if not isinstance(use, ast.Name) or isinstance(tree.parents[use], ast.Attribute):
        return None
    home, around = tree.function(use), {use, *tree.ancestors(use)}
    held = next((one for one in _defaults(home, use.id) if getattr(one, "value", 0) is None), None)
    own = (n for n in ast.walk(home) if isinstance(n, ast.stmt | ast.IfExp))
    for node in sorted(own, key=lambda one: (one.lineno, one.col_offset)):
        if node is home or tree.function(node) is not home:
            continue
        if node not in around and not is_after(use, node):
            continue
        has_looped = isinstance(node, ast.For | ast.While) and node not in around
        if use.id in (tree.stored_by(node) if has_looped else _tested(node)):
            held = None
        elif isinstance(node, ast.Assign) and node not in around:
            for value in _assigned_to(use.id, node):
                if isinstance(value, ast.Constant) or not around.isdisjoint(tree.block(node)):
                    held = value
    return held if isinstance(held, ast.Constant) else None


def may_be_left_out(tree: Tree, use: ast.expr) -> bool:
    """An operator, or a call's first argument, would have failed on None."""
    user = tree.parents[use]
    return isinstance(user, ast.keyword) or use in getattr(user, "args", [])[1:]


def _tested(node: ast.AST) -> set[str]:
    return names_in(node.test) if isinstance(node, ast.If | ast.IfExp | ast.Assert) else set()


def _assigned_to(name: str, statement: ast.Assign) -> Iterator[ast.expr]:
    pairs = (pair for target in statement.targets for pair in paired(target, statement.value))
    for target, value in pairs:
        if any(getattr(one, "id", None) == name for one in getattr(target, "elts", [target])):
            yield value


def _defaults(function: ast.AST, name: str) -> Iterator[ast.expr | None]:
    if isinstance(given := getattr(function, "args", None), ast.arguments):
        positional = zip(
            (*given.posonlyargs, *given.args)[::-1], given.defaults[::-1], strict=False
        )
        pairs = (*positional, *zip(given.kwonlyargs, given.kw_defaults, strict=True))
        yield from (default for parameter, default in pairs if parameter.arg == name)
