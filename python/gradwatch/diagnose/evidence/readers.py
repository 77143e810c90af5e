"""Who goes on to read what a refused write was to change, and so would miss a write to a copy.

The run ended at the write, so the variables tell what shares its memory, and the text what is read.
"""

import ast
from collections.abc import Iterator
from typing import NamedTuple

from gradwatch.diagnose.evidence import accesses
from gradwatch.diagnose.evidence.activations import Activation
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.evidence.values import tensors_in
from gradwatch.diagnose.source import flow, syntax
from gradwatch.diagnose.source.arguments import arguments_on
from gradwatch.diagnose.source.flow import Access, Path
from gradwatch.diagnose.source.syntax import is_after
from gradwatch.trace.model import Call

_NO_VALUES = syntax.TELL_NO_VALUES | {"grad"}


class Reader(NamedTuple):
    activation: Activation
    path: Path


def of(story: Story) -> list[Reader]:
    """Innermost first. The written expression does not count, since it would get the new tensor."""
    write, found = story.write, list[Reader]()
    if write is None:
        return found
    given = arguments_on(story.syntax, write.call, write.memory.address)
    written = [] if story.namer.inplace_module(write.call) else given[:1]
    replaced = {*filter(None, map(flow.holder_of, written))}
    for here in story.activations:
        paths = (_tensor_at(here, path) for path in _read_later(here, replaced))
        found += (Reader(here, path) for path in sorted({*filter(None, paths)}))
        replaced = set()
    return found


def is_result_read_later(story: Story, write: Call) -> bool:
    """After backward, by way of a variable that has the written tensor with its graph."""
    paths = ((here, path) for here in story.activations for path in _read_later(here, set()))
    held = (one for here, path in paths for one in tensors_in(here.bindings.nearest(path)))
    return any(one.node and write in one.writers for one in held)


def _read_later(here: Activation, replaced: set[Path]) -> set[Path]:
    running = here.running
    found = Access(binds=replaced)
    found.then(accesses.of(here.bindings, *_to_the_right(here)))
    found.binds |= running.access.binds
    for statement in here.statements[running.index + 1 :]:
        if not _only_prints(statement.node):
            found.then(statement.access, is_certain=running.is_sure_before(statement))
    return found.reads


def _to_the_right(here: Activation) -> Iterator[ast.expr]:
    """What the running statement has yet to evaluate."""
    for holder in here.tree.ancestors(here.current):
        parts = (part for part in ast.iter_child_nodes(holder) if isinstance(part, ast.expr))
        yield from (part for part in parts if is_after(part, here.current))
        if isinstance(holder, ast.stmt):
            break


def _only_prints(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and syntax.called_name(statement.value) == "print"


def _tensor_at(here: Activation, path: Path) -> Path | None:
    """The part of the path that holds the written values, if those are what it reads."""
    for end in range(len(path), 0, -1):
        if value := here.bindings.at(path[:end]):
            member = flow.name_of(path[: end + 1]) if path[end:] else None
            shows_write = any(tensor.shows_write for tensor in tensors_in(value))
            return path[:end] if shows_write and member not in _NO_VALUES else None
    return None


def is_left_for(story: Story, reader: Reader) -> bool:
    """It called code that neither trains with the new values nor hands on a result of them."""
    caller, path = reader
    is_passed = bool(flow.overlap([path], flow.access([caller.current]).reads))
    inner = story.activations[: story.activations.index(caller)]
    if not inner:
        return is_passed
    if not is_passed and path[1:]:
        return False
    trains = any(statement.events for here in inner for statement in here.statements)
    return not (trains or (inner[-1].is_called_for_result(caller) and _hands_on(inner[-1])))


def _hands_on(here: Activation) -> bool:
    """Whether what the running call was given goes into the function's result."""
    names = syntax.names_in(here.current)
    for statement in here.statements[here.running.index :]:
        if any(names & syntax.names_in(part) for part in statement.parts):
            if statement.may_leave:
                return True
            names |= {path[0] for path in statement.access.changes if path}
    return False
