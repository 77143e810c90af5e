"""Small changes to single expressions and statements. Each adds to a patch, and returns it."""

import ast
from collections.abc import Iterable

from gradwatch.diagnose.source.patch import Patch, as_kind, indentation_step, known, require
from gradwatch.diagnose.source.syntax import Located, Tree, called_name, end_of, start_of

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


def operand(tree: Tree, node: ast.expr) -> str:
    """The expression's text, safe to put beside an operator or before a dot."""
    return tree.text(node) if isinstance(node, _ATOMS) else f"({tree.text(node)})"


def call_method(patch: Patch, tree: Tree, nodes: Iterable[ast.expr], method: str) -> Patch:
    """Each expression followed by a call such as `.clone()`."""
    nodes = list(nodes)
    for node in nodes:
        if not any(up in nodes for up in tree.ancestors(node)):
            opening, closing = ("", "") if isinstance(node, _ATOMS) else ("(", ")")
            patch.surround(tree, node, opening, f"{closing}.{method}()")
    return patch


def unwrap(patch: Patch, tree: Tree, call: Located, given: ast.expr, callee: str = "") -> Patch:
    """What a call was given stands in its place, or is given to another. Edits within it stay."""
    target, statement = tree.assigned(call), tree.statement(call)
    if (
        target
        and tree.parents[call] is statement
        and not callee
        and tree.text(target) == tree.text(given)
    ):
        require(len(tree.block(statement)) > 1)
        return patch.remove(tree, [statement])
    is_whole = tree.parents[call] is statement and given.lineno == given.end_lineno
    is_bare = not callee and (is_whole or isinstance(given, _ATOMS))
    patch.splice(tree, start_of(call), start_of(given), "" if is_bare else f"{callee}(")
    return patch.splice(tree, end_of(given), end_of(call), "" if is_bare else ")")


def spell_out(patch: Patch, tree: Tree, statement: ast.AugAssign) -> Patch:
    """`x += y` as `x = x + y`."""
    symbol = known(_OPERATORS.get(type(statement.op)))
    name, value = tree.text(statement.target), statement.value
    binds_tighter = symbol in "+-" and isinstance(
        getattr(value, "op", None), ast.Mult | ast.Div | ast.MatMult | ast.Pow
    )
    is_bare = binds_tighter and value.lineno == value.end_lineno
    right = tree.text(value) if is_bare else operand(tree, value)
    return patch.replace(tree, statement, f"{name} = {name} {symbol} {right}")


def keyword(call: ast.Call, name: str) -> ast.keyword | None:
    return next((given for given in call.keywords if given.arg == name), None)


def is_true(given: ast.keyword | None) -> bool:
    return given is not None and isinstance(given.value, ast.Constant) and given.value.value is True


def _arguments(call: ast.Call) -> list[ast.expr | ast.keyword]:
    return sorted([*call.args, *call.keywords], key=start_of)


def set_keyword(patch: Patch, tree: Tree, call: ast.Call, name: str, value: str) -> Patch:
    require(keyword(call, name) or all(given.arg for given in call.keywords))
    if given := keyword(call, name):
        require(isinstance(given.value, ast.Constant))
        is_set = tree.text(given.value) == value
        return patch if is_set else patch.replace(tree, given.value, value)
    if call.keywords:
        end = end_of(call.keywords[-1])
        return patch.splice(tree, end, end, f", {name}={value}")
    inner = tree.text(call)[:-1].rstrip()
    require("#" not in inner.rpartition("\n")[2])
    comma = "" if not call.args else " " if inner.endswith(",") else ", "
    rows = inner.encode().split(b"\n")
    end = call.lineno + len(rows) - 1, len(rows[-1]) + (call.col_offset if len(rows) == 1 else 0)
    text, added = f"{name}={value}", patch.inserted_at(tree, end)
    is_added = any(one.endswith(text) for one in added)
    return patch if is_added else patch.splice(tree, end, end, (", " if added else comma) + text)


def drop_keyword(patch: Patch, tree: Tree, call: ast.Call, name: str) -> Patch:
    given, arguments = known(keyword(call, name)), _arguments(call)
    start, end = start_of(given), end_of(given)
    if following := arguments[arguments.index(given) + 1 :]:
        return patch.splice(tree, start, start_of(following[0]), "")
    if len(arguments) == 1:
        require(tree.text(call).startswith(tree.text(call.func)))  # no brackets around it
        return patch.splice(tree, end_of(call.func), end_of(call), "()")
    # The comma goes too. It may stand on the line before, and after a closing bracket.
    rows = [tree.source.text_at(line).encode() for line in range(call.lineno, given.lineno + 1)]
    before = b"\n".join([*rows[:-1], rows[-1][: given.col_offset]]).rstrip()
    require(before.endswith(b","))
    kept = before.removesuffix(b",").split(b"\n")
    return patch.splice(tree, (call.lineno + len(kept) - 1, len(kept[-1])), end, "")


def inplace_flag(call: ast.Call) -> ast.expr | None:
    """The `True` of `inplace=True`, which may also be the last positional argument."""
    named = keyword(call, "inplace")
    flag = named.value if named else call.args[-1] if call.args else None
    return flag if isinstance(flag, ast.Constant) and flag.value is True else None


def call_out_of_place(
    patch: Patch, tree: Tree, call: ast.Call, op: str, assign_to: str | None
) -> Patch:
    """`x.op_()` as `x.op()`, or `inplace=True` as `inplace=False`, perhaps assigned to a name."""
    callee = tree.text(call.func)
    prefix = f"{assign_to} = " if assign_to else ""
    if op.endswith("_"):
        require(callee.endswith(op))
        return patch.replace(tree, call.func, prefix + callee[:-1])
    patch.replace(tree, known(inplace_flag(call)), "False")
    return patch.replace(tree, call.func, prefix + callee)


def copied_lines(
    changes: Patch, statements: Iterable[tuple[Tree, ast.stmt]], destination: Located
) -> list[str]:
    """The statements with their `changes`, each under the `with` blocks that it would leave."""
    lines: list[str] = []
    opened: list[ast.With] = []
    for tree, statement in statements:
        step, shared = indentation_step(tree), set(tree.ancestors(destination))
        left = (up for up in tree.ancestors(statement) if up not in shared)
        blocks = [up for up in left if isinstance(up, ast.With)][::-1]
        for depth, block in enumerate(blocks):
            if opened[: depth + 1] != blocks[: depth + 1]:
                lines.append(f"{step * depth}with {', '.join(_items(tree, block))}:")
        opened = blocks
        lines += [step * len(blocks) + line for line in changes.take_lines(tree, statement)]
    return lines


def _items(tree: Tree, block: ast.With) -> Iterable[str]:
    for item in block.items:
        require(isinstance(item.context_expr, ast.Call) and not item.optional_vars)
        yield tree.text(item.context_expr)


def make_non_reentrant(patch: Patch, tree: Tree, node: ast.AST) -> Patch:
    call = as_kind(node, ast.Call)
    require(called_name(call) in ("checkpoint", "checkpoint_sequential"))
    return set_keyword(patch, tree, call, "use_reentrant", "False")
