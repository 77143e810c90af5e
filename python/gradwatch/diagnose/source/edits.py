"""Edits to the user's source, as whole lines. Each function gives None where it cannot be sure."""

import ast
import re
from typing import NamedTuple

from gradwatch.diagnose.source.syntax import Located, Tree
from gradwatch.trace.frames import is_users_file
from gradwatch.trace.sources import Source

_OPERATORS = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.FloorDiv: "//",
    ast.Mod: "%",
    ast.Pow: "**",
    ast.BitAnd: "&",
    ast.BitOr: "|",
    ast.BitXor: "^",
}
_ATOMS = (ast.Name, ast.Attribute, ast.Subscript, ast.Call, ast.Constant)


class Edit(NamedTuple):
    source: Source
    line: int
    old: str
    new: str


def _editable(tree: Tree, first: int, last: int) -> list[str] | None:
    """The lines, if they are the user's own and read the same in the editor as they compiled."""
    source, lines = tree.source, range(first, last + 1)
    if is_users_file(source.filename) and all(map(source.shows_as_compiled, lines)):
        return list(map(source.text_at, lines))
    return None


def replace(tree: Tree, changes: list[tuple[Located, str]]) -> Edit | None:
    """Replace expressions or statements that do not overlap."""
    first = min(node.lineno for node, _ in changes)
    lines = _editable(tree, first, max(node.end_lineno or 0 for node, _ in changes))
    if lines is None:
        return None
    encoded = [line.encode() for line in lines]

    def offset(line: int | None, column: int | None) -> int:
        return sum(len(text) + 1 for text in encoded[: (line or 0) - first]) + (column or 0)

    text = b"\n".join(encoded)
    for node, new in sorted(changes, key=lambda c: (c[0].lineno, c[0].col_offset), reverse=True):
        start, end = (
            offset(node.lineno, node.col_offset),
            offset(node.end_lineno, node.end_col_offset),
        )
        text = text[:start] + new.encode() + text[end:]
    return Edit(tree.source, first + tree.source.shift, "\n".join(lines), text.decode())


def _indent(tree: Tree, statement: ast.stmt) -> str | None:
    """None if the statement does not start its line."""
    before = tree.source.text_at(statement.lineno).encode()[: statement.col_offset].decode()
    is_elif = tree.text(statement).startswith("elif")
    return None if before.strip() or is_elif else before


def insert_before(tree: Tree, statement: ast.stmt, new: list[str]) -> Edit | None:
    lines, indent = _editable(tree, statement.lineno, statement.lineno), _indent(tree, statement)
    if lines is None or indent is None:
        return None
    text = "\n".join([*(indent + line for line in new), lines[0]])
    return Edit(tree.source, statement.lineno + tree.source.shift, lines[0], text)


def insert_after(tree: Tree, statement: ast.stmt, new: list[str]) -> Edit | None:
    last = statement.end_lineno or statement.lineno
    lines, indent = _editable(tree, last, last), _indent(tree, statement)
    if lines is None or indent is None:
        return None
    text = "\n".join([lines[0], *(indent + line for line in new)])
    return Edit(tree.source, last + tree.source.shift, lines[0], text)


def under_no_grad(tree: Tree, statement: ast.stmt) -> Edit | None:
    lines = _editable(tree, statement.lineno, statement.end_lineno or 0)
    indent = _indent(tree, statement)
    if lines is None or indent is None or hasattr(statement, "body"):
        return None
    if re.search(r"\b(grad|backward)\(", tree.text(statement)):
        return None  # it may build the graph that it differentiates
    unit = "\t" if "\t" in indent else "    "
    text = "\n".join([f"{indent}with torch.no_grad():", *(unit + line for line in lines)])
    return Edit(tree.source, statement.lineno + tree.source.shift, "\n".join(lines), text)


def operand(tree: Tree, node: ast.expr) -> str:
    """The expression's text, safe to put beside an operator or before a dot."""
    return tree.text(node) if isinstance(node, _ATOMS) else f"({tree.text(node)})"


def cloned(tree: Tree, nodes: list[ast.expr]) -> Edit | None:
    outermost = [node for node in nodes if not any(up in nodes for up in tree.ancestors(node))]
    return replace(tree, [(node, f"{operand(tree, node)}.clone()") for node in outermost])


def spelled_out(tree: Tree, statement: ast.AugAssign) -> Edit | None:
    """`x += y` as `x = x + y`."""
    symbol = _OPERATORS.get(type(statement.op))
    if symbol is None:
        return None
    name, value = tree.text(statement.target), statement.value
    binds_tighter = symbol in "+-" and isinstance(
        getattr(value, "op", None), ast.Mult | ast.Div | ast.MatMult | ast.Pow
    )
    right = (
        tree.text(value)
        if binds_tighter and value.lineno == value.end_lineno
        else operand(tree, value)
    )
    return replace(tree, [(statement, f"{name} = {name} {symbol} {right}")])


def with_graph_kept(tree: Tree, call: Located, name: str) -> Edit | None:
    """A call of `autograd.grad` with `create_graph=True` or `retain_graph=True`."""
    if not isinstance(call, ast.Call) or len(call.args) > 3:
        return None
    given = {keyword.arg: keyword.value for keyword in call.keywords}
    flags = [given[flag] for flag in ("create_graph", "retain_graph") if flag in given]
    if None in given or not all(isinstance(flag, ast.Constant) for flag in flags):
        return None
    if name in given:
        needed = flags if name == "create_graph" else [given[name]]
        return replace(tree, [(flag, "True") for flag in needed])
    if "retain_graph" in given:
        return replace(tree, [(given["retain_graph"], f"True, {name}=True")])
    text = tree.text(call)[:-1]
    body = text.rstrip()
    if "#" in body.rpartition("\n")[2]:
        return None
    return replace(tree, [(call, f"{body.removesuffix(',')}, {name}=True{text[len(body) :]})")])


def without_keyword(tree: Tree, call: Located, name: str) -> Edit | None:
    """The call without `name=True`."""
    text, count = re.subn(rf",\s*{name}\s*=\s*True\b", "", tree.text(call))
    return replace(tree, [(call, text)]) if count == 1 else None


def inplace_flag(call: ast.Call) -> ast.expr | None:
    """The `True` of `inplace=True`, which may also be the last positional argument."""
    named = (keyword.value for keyword in call.keywords if keyword.arg == "inplace")
    flag = next(named, call.args[-1] if call.args else None)
    return flag if isinstance(flag, ast.Constant) and flag.value is True else None


def out_of_place_call(tree: Tree, call: ast.Call, op: str, assign_to: str | None) -> Edit | None:
    """`x.op_()` as `x.op()`, or `inplace=True` as `inplace=False`, perhaps assigned to a name."""
    callee = tree.text(call.func)
    prefix = f"{assign_to} = " if assign_to else ""
    if op.endswith("_") and callee.endswith(op):
        return replace(tree, [(call.func, prefix + callee[:-1])])
    if not op.endswith("_") and (flag := inplace_flag(call)):
        return replace(tree, [(call.func, prefix + callee), (flag, "False")])
    return None
