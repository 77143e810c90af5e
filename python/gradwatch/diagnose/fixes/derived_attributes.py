"""Attributes that `__init__` computes from the weights move to the methods that use them."""

import ast

from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.fixes import retention
from gradwatch.diagnose.fixes.fix import Fix, offer
from gradwatch.diagnose.fixes.repeating import makes_something_new
from gradwatch.diagnose.source import flow
from gradwatch.diagnose.source.flow import Path
from gradwatch.diagnose.source.patch import Patch, as_kind, known, require
from gradwatch.diagnose.source.syntax import Tree, is_store, names_in, start_of
from gradwatch.trace import graphs
from gradwatch.wording import code, listing

Derived = dict[Path, ast.Assign]
"""One class's attributes with their statements, in order."""


def derive_where_used(story: Story) -> Fix:
    behind = (node for node in graphs.reachable(story.training.results_to_renew) if not node.leaf)
    places = (known(story.syntax.of(node.call)) for node in behind)
    made = {as_kind(tree.statement(part), ast.Assign): tree for tree, part in places}
    by_setup: dict[tuple[Tree, ast.FunctionDef], Derived] = {}
    for statement in sorted(made, key=start_of):
        setup = as_kind(made[statement].function(statement), ast.FunctionDef)
        derived = by_setup.setdefault((made[statement], setup), {})
        derived[_attribute_of(statement, setup)] = statement
    patch, names = Patch(), list[str]()
    for (tree, setup), derived in by_setup.items():
        _move(story, tree, setup, derived, patch)
        names += (code("".join(attribute)) for attribute in derived)
    require(names)
    return offer(story, "recompute", retention.drop_needless(story, patch), results=listing(names))


def _attribute_of(statement: ast.Assign, setup: ast.FunctionDef) -> Path:
    """The statement must need nothing but `self`, so that any method can run it."""
    attribute = known(flow.path_of(statement.targets[0]))
    require(setup.name == "__init__" and statement in setup.body and len(attribute) == 2)
    own = {n.arg for n in ast.walk(setup) if isinstance(n, ast.arg)} - {attribute[0]}
    own |= {n.id for n in ast.walk(setup) if isinstance(n, ast.Name) and is_store(n)}
    require(own.isdisjoint(names_in(statement.value)))
    require(not any(map(makes_something_new, ast.walk(statement))))
    return attribute


def _move(story: Story, tree: Tree, setup: ast.FunctionDef, derived: Derived, patch: Patch) -> None:
    statements = [*derived.values()]
    uses = [n for n in ast.walk(tree.parents[setup]) if flow.path_of(n) in derived]
    require({*filter(is_store, uses)} == {target for one in statements for target in one.targets})
    methods = {tree.function(use) for use in uses if tree.statement(use) not in statements}
    require(methods and setup not in methods)
    for method in methods:
        body = as_kind(method, ast.FunctionDef).body
        first = next(one for one in body if any(node in uses for node in ast.walk(one)))
        copies = (Patch().take_lines(tree, one) for one in _needed_by(method, derived))
        patch.insert_before(tree, first, [line for lines in copies for line in lines])
    trees = {tree, *(activation.tree for activation in story.activations)}
    names = {attribute[1] for attribute in derived}
    named = (n for one in trees for n in one.parents if f".{getattr(n, 'attr', '')}" in names)
    if all(node in uses for node in named):  # other code may read them before the first call
        patch.remove(tree, [*statements])


def _needed_by(method: ast.AST, derived: Derived) -> list[ast.Assign]:
    read, found = set(map(flow.path_of, ast.walk(method))), list[ast.Assign]()
    for attribute, statement in reversed(derived.items()):
        if attribute in read:
            read.update(map(flow.path_of, ast.walk(statement)))
            found.insert(0, statement)
    return found
