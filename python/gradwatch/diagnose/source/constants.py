"""Reading from the source whether a variable may hold a number or None, and not yet a tensor."""

import ast
from collections.abc import Iterator

from gradwatch.diagnose.source.syntax import Tree, is_after, names_in, paired


def may_be_constant(tree: Tree, use: ast.expr) -> bool:
    """As a running product is in its first turn, or an argument that was left out."""
    if not isinstance(use, ast.Name):
        return False
    home, around = tree.function(use), {use, *tree.ancestors(use)}
    may_be = any(isinstance(one, ast.Constant) for one in _defaults(home, use.id))
    own = (n for n in ast.walk(home) if isinstance(n, ast.stmt | ast.IfExp))
    for node in sorted(own, key=lambda one: (one.lineno, one.col_offset)):
        if node is home or tree.function(node) is not home:
            continue
        if node not in around and not is_after(use, node):
            continue
        if use.id in _tested(node):
            may_be = False
        elif isinstance(node, ast.Assign) and node not in around:
            for value in _assigned_to(use.id, node):
                is_sure = not around.isdisjoint(tree.block(node))
                may_be = isinstance(value, ast.Constant) or (may_be and not is_sure)
    return may_be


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
