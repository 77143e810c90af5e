"""A function that is called for its result, and on the way writes to what its caller still uses."""

import ast
from typing import NamedTuple

from gradwatch.diagnose.evidence.aliasing import later_readers
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.source.arguments import arguments_on
from gradwatch.diagnose.source.syntax import (
    Located,
    Tree,
    called_name,
    is_after,
    names_in,
    own_parameters,
)
from gradwatch.trace.model import Call, Write
from gradwatch.trace.sources import Site


class SideEffect(NamedTuple):
    tree: Tree
    call: ast.Call
    argument: ast.expr
    reader: Call
    """It uses the tensor after that call, by the name that it had before."""
    site: Site


def of(story: Story) -> SideEffect | None:
    write, save = story.write, story.save
    if not (write and save and save.call) or write.memory.owners:
        return None
    saving = story.sites.user_stack(save.call)
    for site in story.sites.user_stack(write.call)[1:]:
        if site in saving:
            return None  # a copy that is made here would be saved as well
        if found := _at(story, site):
            return found
    return None


def is_unmeant(story: Story) -> bool:
    """The function wrote for the sake of its own result: the tensor itself, or a measure of it."""
    found, write = of(story), story.write
    if not (found and write):
        return False
    return is_returned(story, write.call) or _is_only_measured(story, write, found)


def _is_only_measured(story: Story, write: Write, effect: SideEffect) -> bool:
    """As a metric does, it puts in constants, and compares them with labels outside the graph."""
    before = (call for call, _ in later_readers(write) if call.time < effect.reader.time)
    within = [call for call in before if effect.site in story.sites.user_stack(call)]
    writes = {one.call for one in write.memory.writes or ()}
    if not within or within[-1] in writes or (write.target and write.target.operands_need_grad):
        return False
    reads = {*within} - writes
    compares = any(len({*filter(None, call.arguments)}) > 1 for call in reads)
    return compares and reads.isdisjoint(node.call for node in story.graph)


def is_returned(story: Story, write: Call | None) -> bool:
    """The writing function ends by returning the argument that it has written to."""
    if (found := story.syntax.of(write)) is None:
        return False
    home, written = found[0].function(found[1]), getattr(found[1], "target", found[1])
    match getattr(home, "body", None):
        case [*_, ast.Return(ast.Name(name))]:
            return name in own_parameters(home) & names_in(written)
    return False


def _at(story: Story, site: Site) -> SideEffect | None:
    found, write = story.syntax.at(site), story.write
    if not (found and write and isinstance(call := found[1], ast.Call)):
        return None
    tree, statement = found[0], found[0].statement(call)
    if isinstance(tree.parents[call], ast.Expr) or (called_name(call) or "").endswith("_"):
        return None  # as with PyTorch's own, the write is then what it is for
    given = {tree.text(_undetached(one)): one for one in call.args}
    for reader, _ in later_readers(write):
        place = story.syntax.of(reader)
        use = place[1] if place and place[0] is tree else None
        if use and tree.function(use) is tree.function(call) and is_after(use, call):
            names = {*map(tree.text, arguments_on(story.syntax, reader, write.memory.address))}
            if unchanged := (names & given.keys()) - _bound_between(tree, statement, use):
                return SideEffect(tree, call, given[unchanged.pop()], reader, site)
    return None


def _undetached(argument: ast.expr) -> ast.expr:
    match argument:
        case ast.Call(ast.Attribute(value, "detach")) | ast.Attribute(value, "data"):
            return value
    return argument


def _bound_between(tree: Tree, first: ast.stmt, reader: Located) -> set[str]:
    assignments = (one for one in ast.walk(tree.function(first)) if isinstance(one, ast.Assign))
    between = (one for one in assignments if not is_after(first, one) and is_after(reader, one))
    return set[str]().union(*map(tree.stored_by, between))
