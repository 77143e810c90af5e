"""The `with` block or decorator that had gradients off while a call was made."""

import ast
from collections.abc import Callable, Iterator
from itertools import takewhile
from typing import NamedTuple

from gradwatch.diagnose.source.syntax import Syntax, Tree
from gradwatch.trace.model import Call
from gradwatch.trace.sources import Site


class Switch(NamedTuple):
    within: Site
    """The expression under it that led to the call."""
    tree: Tree
    holder: ast.With | ast.FunctionDef
    expression: ast.expr

    @property
    def site(self) -> Site:
        node = self.expression
        span = node.lineno, node.end_lineno or 0, node.col_offset, node.end_col_offset or 0
        return Site(self.within.source, span, self.within.function)


def turning_off(syntax: Syntax, call: Call, in_force: Call | None) -> Switch | None:
    """`in_force` is the `set_grad_enabled` that was seen to do so. Another may have been on."""
    _, seen = syntax.of(in_force) or (None, None)

    def turns_off(expression: ast.expr) -> bool:
        if isinstance(expression, ast.Call) and name_of(expression) == "set_grad_enabled":
            given = (*expression.args, *(one.value for one in expression.keywords))
            return expression is seen or [*map(ast.unparse, given)] == ["False"]
        return name_of(expression) in ("no_grad", "inference_mode")

    return next(_around(syntax, call, turns_off), None)


def to_inference_mode(syntax: Syntax, call: Call | None) -> list[Switch]:
    """Up to one that is given a flag, and so may have it off."""
    found = [*_around(syntax, call, lambda expression: name_of(expression) == "inference_mode")]
    bare = takewhile(lambda one: ast.unparse(one.expression).endswith("()"), found[1:])
    return [*found[:1], *bare]


def _around(
    syntax: Syntax, call: Call | None, fits: Callable[[ast.expr], bool]
) -> Iterator[Switch]:
    """Those in the user's code, innermost first."""
    for site in syntax.sites.user_stack(call) if call else ():
        tree = syntax.tree(site.source)
        statement = tree.statement_on(site.span[0])
        for holder in tree.ancestors(statement) if statement else ():
            if isinstance(holder, ast.With):
                expressions = [item.context_expr for item in holder.items]
            elif isinstance(holder, ast.FunctionDef):
                expressions = holder.decorator_list
            else:
                continue
            for expression in expressions:
                if fits(expression):
                    yield Switch(site, tree, holder, expression)
            if isinstance(holder, ast.FunctionDef):
                break


def name_of(expression: ast.expr) -> str | None:
    match expression:
        case ast.Call(func=callee):
            return name_of(callee)
        case ast.Attribute(attr=name) | ast.Name(name):
            return name
    return None
