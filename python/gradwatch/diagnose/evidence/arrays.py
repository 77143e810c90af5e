"""The NumPy arrays through which a tensor is changed."""

import ast
from collections.abc import Iterator

from gradwatch.diagnose.evidence.activations import Statement
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.source import syntax
from gradwatch.trace.model import Call, KnownBy
from gradwatch.trace.variables import Value

_FILLING = ("copyto", "fill", "put", "putmask", "place", "shuffle", "sort")


def exporting_call(story: Story) -> Call | None:
    """The `.numpy()` since the save whose array the writing line names, in the same function."""
    write, saved, site = story.write, story.saving_call, story.site_of_write(story.write)
    if not (write and saved and site) or write.known_by is not KnownBy.LINE:
        return None
    statement = story.syntax.tree(site.source).statement_on(site.span[0])
    named = syntax.names_in(statement) if statement else set()
    for call in reversed(write.memory.exports):
        there = story.sites.of(call)
        is_own = call.op == "numpy" and call.time > saved.time and syntax.is_direct(call)
        if (
            is_own
            and there
            and story.syntax.is_beside(there, site)
            and _variable(story, call) in named
        ):
            return call
    return None


def filled_by(statement: Statement) -> Iterator[Value | None]:
    """What it may write to. NumPy makes no call that is recorded, so only the source tells."""
    yield from map(statement.bindings.nearest, statement.access.changes - statement.access.binds)
    for _, call, bindings in statement.bound_calls():
        yield from (bindings.evaluate(one.value) for one in call.keywords if one.arg == "out")
        if syntax.called_name(call) in _FILLING:
            targets = (getattr(call.func, "value", None), *call.args[:1])
            yield from map(bindings.evaluate, targets)


def _variable(story: Story, call: Call) -> str | None:
    """The name that got the array, perhaps after a `transpose` or an index."""
    found = story.syntax.of(call)
    if found is None:
        return None
    tree, value = found[0], found[1]
    for parent in tree.ancestors(value):
        match parent:
            case ast.Assign([ast.Name(name)]):
                return name
            case ast.Attribute(_, "mean" | "sum" | "min" | "max" | "std" | "copy"):
                break
            case ast.Attribute(inner) | ast.Subscript(inner) | ast.Call(inner) if inner is value:
                value = parent
            case _:
                break
    return None
