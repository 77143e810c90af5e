"""The `with` block or decorator that had gradients off while a call was made."""

import ast
from typing import NamedTuple

from gradwatch.diagnose.source.syntax import Syntax, Tree
from gradwatch.trace.model import Call
from gradwatch.trace.sources import Site

ALWAYS_OFF = ("no_grad", "inference_mode")
TURN_GRADIENTS_OFF = (*ALWAYS_OFF, "set_grad_enabled")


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


def around(syntax: Syntax, call: Call | None, names: tuple[str, ...]) -> Switch | None:
    """The innermost in the user's code that has one of these names."""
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
                if name_of(expression) in names:
                    return Switch(site, tree, holder, expression)
            if isinstance(holder, ast.FunctionDef):
                break
    return None


def name_of(expression: ast.expr) -> str | None:
    match expression:
        case ast.Call(func=callee):
            return name_of(callee)
        case ast.Attribute(attr=name) | ast.Name(name):
            return name
    return None
