"""The variable through which an old graph reaches a new one."""

from __future__ import annotations

import ast
from typing import TYPE_CHECKING, NamedTuple, TypeGuard

from gradwatch.diagnose.source.syntax import Tree, is_reference, is_store
from gradwatch.trace.model import Node

if TYPE_CHECKING:
    from gradwatch.diagnose.story import Story


class LoopState(NamedTuple):
    tree: Tree
    statement: ast.Assign
    names: list[str]


def _is_stored_reference(node: ast.AST) -> TypeGuard[ast.expr]:
    return is_reference(node) and is_store(node)


def carrier_name(story: Story, old: Node, new: Node | None) -> str | None:
    collection = collected_in(story, old) if new else None
    states = loop_states(story, old, new)
    carried, label = states[-1].names if states else [], story.namer.label(old)
    state = label if label in carried else ", ".join(carried)
    if named := collection or old.variable or state:
        return named
    passed = _passed_as(story, old, new)
    kept = _kept_in(story, old, new) if new and passed in (None, label) else None
    return kept or passed or label or _target_of(story, old)


def _kept_in(story: Story, old: Node, new: Node) -> str | None:
    """The variable that took the old result in, before its own name went to a newer one."""
    site = story.sites.of(old.call)
    later = (node.call for node in story.graph if node.call and not story.is_old(node))
    if not any(
        story.sites.of(call) is site and call.time > new.call.time for call in later if new.call
    ):
        return None
    return story.namer.nearest_label(new, lambda n: [up for up in story.above if n in up.inputs])


def _passed_as(story: Story, old: Node, new: Node | None) -> str | None:
    """The name that it had when it was used. Its first name may belong to a newer tensor."""
    if not (old.call and len(old.call.results) == 1 and new and new.call):
        return None
    found = story.syntax.of(new.call)
    passed = story.syntax.arguments_on(new.call, old.call.results[0])
    return found[0].text(passed[0]) if found and passed and is_reference(passed[0]) else None


def _statement_of(story: Story, node: Node) -> tuple[Tree, ast.stmt] | None:
    """The statement that took the node's result, past any functions that just returned it."""
    sites = story.sites.user_stack(node.call) if node.call else []
    for tree, expression in filter(None, map(story.syntax.at, sites)):
        if not isinstance(statement := tree.statement(expression), ast.Return):
            return tree, statement
    return None


def _target_of(story: Story, node: Node) -> str | None:
    match _statement_of(story, node):
        case tree, ast.Assign([ast.Subscript(value=holder)]) if is_reference(holder):
            return tree.text(holder)
        case tree, ast.Assign([target]):
            return tree.text(target)
    return None


def collected_in(story: Story, node: Node) -> str | None:
    """The list that the node's result was appended to, or the sum that it was added to."""
    match _statement_of(story, node):
        case tree, ast.Expr(ast.Call(ast.Attribute(holder, "append" | "extend"))):
            return tree.text(holder)
        case tree, ast.AugAssign(target=total, op=ast.Add() | ast.Sub()):
            return tree.text(total)
        case tree, ast.Assign([total], ast.BinOp(left, ast.Add() | ast.Sub())):
            return tree.text(total) if tree.text(total) == tree.text(left) else None
    return None


def is_appended(story: Story, node: Node) -> bool:
    found = _statement_of(story, node)
    return bool(found and isinstance(found[1], ast.Expr) and collected_in(story, node))


def loop_states(story: Story, old: Node, new: Node | None) -> list[LoopState]:
    """Statements like `h = step(x, h)` that made `old` and then used it, innermost first."""
    if not (old.call and new and new.call):
        return []
    found = []
    again = {(site.source, site.span) for site in story.sites.user_stack(new.call)}
    for site in story.sites.user_stack(old.call):
        located = story.syntax.at(site) if (site.source, site.span) in again else None
        statement = located[0].statement(located[1]) if located else None
        if located and isinstance(statement, ast.Assign):
            tree = located[0]
            used = {tree.text(n) for n in ast.walk(statement.value) if is_reference(n)}
            stored = (n for n in ast.walk(statement.targets[0]) if _is_stored_reference(n))
            if carried := [tree.text(n) for n in stored if tree.text(n) in used]:
                found.append(LoopState(tree, statement, carried))
    return found
