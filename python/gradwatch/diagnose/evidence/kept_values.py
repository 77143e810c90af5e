"""Signs that the program counts on the values which a write destroys.

A copy at the saving line would then end the error, and leave the program computing nonsense.
"""

import ast
from collections import Counter

from gradwatch.diagnose.evidence import aliasing
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.evidence.values import tensors_in
from gradwatch.diagnose.source.syntax import is_direct, is_reference
from gradwatch.trace.model import Memory, Write
from gradwatch.trace.variables import Container
from gradwatch.wording import shorten


def are_needed(story: Story) -> bool:
    return bool(list_of_one_tensor(story) or start_of_each_step(story))


def list_of_one_tensor(story: Story) -> str | None:
    """A list that has got the written tensor again and again, so that all entries are the last."""
    write = story.write
    if write is None or write.memory.parameter:
        return None
    others = {one.call for one in write.memory.writes or ()} - {write.call}
    if not any(story.is_same_route(call, write.call) for call in others):
        return None
    return _joined(story, write.memory) or _still_held(story, write)


def _joined(story: Story, memory: Memory) -> str | None:
    """`[x, x]` and `[x] * n` repeat it on purpose."""
    call = memory.joined_to_itself_by
    match story.syntax.of(call) if call and is_direct(call) else None:
        case tree, ast.Call(_, [ast.ListComp(entry) as listed, *_]) if not is_reference(entry):
            return shorten(tree.text(listed))
        case tree, ast.Call(_, [listed, *_]) if is_reference(listed):
            return tree.text(listed)
    return None


def _still_held(story: Story, write: Write) -> str | None:
    for here in story.activations:
        for path, value in here.bindings.everything():
            held = tensors_in(value) if isinstance(value, Container) and value.kind is list else ()
            nodes = Counter(one.node for one in held if one.node and one.node.call in one.writers)
            repeated = (node for node, count in nodes.items() if count > 1)
            if any(story.is_same_route(node.call, write.call) for node in repeated):
                return "".join(path)
    return None


def start_of_each_step(story: Story) -> str | None:
    """The tensor's own name, if it is from before the loop and each step takes it under another."""
    write, written = story.write, aliasing.written_name(story)
    if not (write and written and write.target and write.target.operands_need_grad):
        return None
    tree, _, name = written
    for here in story.activations:
        made = here.statement_of(write.memory.origin)
        if made and here.loops and not made.is_inside(here.loops[0]):
            turn = [statement.access for statement in here.inside(here.loops[0])]
            is_taken = any((name.id,) in one.binds - one.reads for one in turn)
            is_passed = tree.function(name) is not here.home
            values = {path: here.bindings.at(path) for path in made.access.binds}
            own = {p for p, value in values.items() if write.call in getattr(value, "writers", ())}
            stays = len(own) == 1 and all(own.isdisjoint(one.binds) for one in turn)
            return "".join(*own) if stays and (is_taken or is_passed) else None
    return None
