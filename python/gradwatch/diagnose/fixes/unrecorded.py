"""Edits that make a write without autograd recording it."""

import ast

from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.source import edits
from gradwatch.diagnose.source.escapes import records_of
from gradwatch.diagnose.source.patch import Patch, indentation_step, known, only, require
from gradwatch.diagnose.source.syntax import Tree, called_name


def under_no_grad(story: Story, patch: Patch, tree: Tree, *statements: ast.stmt) -> Patch:
    """They follow each other."""
    require(all(not hasattr(one, "body") or one.lineno == one.end_lineno for one in statements))
    lines = (line for one in statements for line in patch.take_lines(tree, one))
    body = [indentation_step(tree) + line for line in lines]
    header = f"with {_name_for_torch(story, patch, tree)}.no_grad():"
    return patch.insert_before(tree, statements[0], [header, *body]).remove(tree, [*statements])


def _name_for_torch(story: Story, patch: Patch, tree: Tree) -> str:
    """It adds the import to a file that has only taken names from it."""
    if name := story.name_for_torch(tree):
        return name
    imports = [node for node in tree.parents if isinstance(node, ast.Import | ast.ImportFrom)]
    names = [one for node in imports for one in node.names]
    if any((one.asname or one.name).partition(".")[0] in ("torch", "*") for one in names):
        return "torch"
    if alias := next((one.asname for one in names if one.name == "torch"), None):
        return alias
    if not tree.source.cell:
        own = (node for node in imports if getattr(node, "module", None) != "__future__")
        first = known(next(filter(tree.root.body.__contains__, own), None))
        patch.insert_before(tree, first, ["import torch"])
    return "torch"


def copy_into(story: Story, patch: Patch, tree: Tree, statement: ast.Assign) -> Patch:
    """`w = values` as `w.copy_(values)`, under `no_grad`."""
    target, block = tree.text(only(statement.targets)), tree.parents[statement]
    around = ast.walk(next(reversed(tree.loops(statement)), None) or tree.function(statement))
    # Another name for the old tensor, as in a test for convergence, would get the new values too.
    require(not any(isinstance(n, ast.Assign) and tree.text(n.value) == target for n in around))
    patch.replace(tree, statement, f"{target}.copy_({tree.text(statement.value)})")
    for loop in tree.loops(statement)[-1:]:  # each entry of a history would show the last values
        edits.call_method(patch, tree, records_of(tree, loop, target), "clone")
    if any(called_name(item.context_expr) == "no_grad" for item in getattr(block, "items", ())):
        return patch
    return under_no_grad(story, patch, tree, statement)
