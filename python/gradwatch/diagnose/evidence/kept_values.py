"""Signs that the program counts on the values which a write destroys.

A copy at the saving line would then end the error, and leave the program computing nonsense.
"""

import ast
from collections.abc import Iterator

from gradwatch.diagnose.evidence import starts
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.source.arguments import arguments_on
from gradwatch.diagnose.source.syntax import Tree, is_after, is_direct, is_reference
from gradwatch.trace.model import Write
from gradwatch.wording import shorten

_REPEATING = ast.For | ast.While | ast.ListComp


def are_needed(story: Story) -> bool:
    return bool(list_of_one_tensor(story) or start_of_each_step(story))


def list_of_one_tensor(story: Story) -> str | None:
    """A list that has got the written tensor again and again, so that all entries are the last."""
    lists = (_list_of(story, write) for write in story.first_writes if not write.memory.parameter)
    return next(filter(None, lists), None)


def _list_of(story: Story, write: Write) -> str | None:
    others = {one.call for one in write.memory.writes or ()} - {write.call}
    is_repeated = any(story.is_same_route(call, write.call) for call in others)
    return (is_repeated and _filled_by_the_loop(story, write)) or _joined(story, write, is_repeated)


def _filled_by_the_loop(story: Story, write: Write) -> str | None:
    """That which repeats the write. The tensor is followed out of functions that return it."""
    same = arguments_on(story.syntax, write.call, write.memory.address)[:1]
    places = filter(None, map(story.syntax.at, story.sites.user_stack(write.call)))
    for depth, (tree, node) in enumerate(places):
        ways = [*filter(None, (node, tree.assigned(node)))] if depth else same
        texts, home = {*map(tree.text, ways)}, tree.function(node)
        around = (up for up in tree.ancestors(node) if tree.function(up) is home)
        if loop := next((up for up in around if isinstance(up, _REPEATING)), None):
            added = _additions(tree, loop)
            return next((shorten(tree.text(to)) for to, e in added if tree.text(e) in texts), None)
        returned = (one.value for one in ast.walk(home) if isinstance(one, ast.Return))
        if not any(value and tree.text(value) in texts for value in returned):
            break
    return None


def _additions(tree: Tree, block: ast.AST) -> Iterator[tuple[ast.expr, ast.expr]]:
    """Each collection that the block adds to, with the entry."""
    for node in ast.walk(block):
        match node:
            case ast.ListComp(entry) if node is block:
                yield node, entry
            case (
                ast.Call(ast.Attribute(holder, "append"), [entry])
                | ast.AugAssign(holder, ast.Add(), ast.Tuple([entry]) | ast.List([entry]))
                | ast.BinOp(holder, ast.Add(), ast.Tuple([entry]) | ast.List([entry]))
            ):
                yield holder, entry
            case ast.Assign([ast.Subscript(holder, ast.Name())], entry) if _is_dict(tree, holder):
                yield holder, entry


def _is_dict(tree: Tree, holder: ast.expr) -> bool:
    """A tensor would take a copy of the entry."""
    literals = (node for node in ast.walk(tree.function(holder)) if isinstance(node, ast.Dict))
    return tree.text(holder) in map(tree.text, filter(None, map(tree.assigned, literals)))


def _joined(story: Story, write: Write, is_repeated: bool) -> str | None:
    """Its entries may also be views of one slice, which only the call that joins them shows."""
    call = write.memory.joined_to_itself_by
    match story.syntax.of(call) if call and is_direct(call) else None:
        case tree, ast.Call(_, [listed, *_]) if is_reference(listed):
            name, home = tree.text(listed), tree.function(listed)
            added = [entry for to, entry in _additions(tree, home) if tree.text(to) == name]
            place = story.syntax.at(story.syntax.beside(write.call, story.sites.of(call)))
            entries = (*_first_entries(tree, home, name), *added)
            is_between = place and len({is_after(entry, place[1]) for entry in entries}) == 2
            return name if added and (is_repeated or is_between) else None
    return None


def _first_entries(tree: Tree, block: ast.AST, name: str) -> Iterator[ast.expr]:
    for node in ast.walk(block):
        if isinstance(node, ast.List) and (to := tree.assigned(node)) and tree.text(to) == name:
            yield from node.elts


def start_of_each_step(story: Story) -> str | None:
    """The write gives it a graph, on which the next step would fail."""
    write = story.write
    if not (write and write.target and write.target.operands_need_grad):
        return None
    start = starts.written_by(story, write.call)
    return start.text if start else None
