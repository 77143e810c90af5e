"""Letting autograd see a mask or a scale that the forward pass applies through `.data`."""

import ast

from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.fixes import copies
from gradwatch.diagnose.fixes.fix import Fix, offer
from gradwatch.diagnose.source.arguments import arguments_on
from gradwatch.diagnose.source.patch import as_kind, known, require
from gradwatch.trace.model import Node, Write

_SCALING = ("mul_", "div_")
_FILLING = ("masked_fill_", "index_fill_", "__setitem__")


def belongs_in_the_gradient(story: Story) -> bool:
    """The model goes on with the masked result. Rounding, unlike that, is meant to be skipped."""
    save, writes = story.save, story.incident.writes
    if not (save and save.is_result and all(_is_a_mask(story, write) for write in writes)):
        return False
    later = _later_users(story)
    is_saved_again = any(one.memory is save.memory for node in later for one in node.saves)
    return is_saved_again or bool(later and writes[0].call.scope)


def _later_users(story: Story) -> set[Node]:
    users, written = story.users.get(known(story.node), ()), known(story.write).call.time
    return {node for node in users if node.call and node.call.time > written}


def _is_a_mask(story: Story, write: Write) -> bool:
    """To fill in other values than 0 is a way to round."""
    match story.syntax.of(write.call) if write.op in _FILLING else None:
        case tree, node:
            filling = node if isinstance(node, ast.Call) else tree.statement(node)
            *_, filler = ast.iter_child_nodes(filling)
            return isinstance(filler, ast.Constant) and filler.value == 0
    return write.op in _SCALING


def without_data(story: Story) -> Fix:
    """The writes go to a copy, which no node may have saved."""
    require(_later_users(story) == story.users[known(story.node)])
    require(not any(known(write.target).operands_need_grad for write in story.incident.writes))
    patch = copies.copy_at_the_save(story).patch
    for call in dict.fromkeys(write.call for write in story.incident.writes):
        tree, node = known(story.syntax.of(call))
        given = arguments_on(story.syntax, call, known(story.save).address)
        written = as_kind(known(next(iter(given), None)), ast.Attribute)
        require(written.attr == "data" and not call.gradients_off)
        # A scale that is taken from the tensor itself would still be left out of the gradient.
        require(len(tree.mentions(tree.statement(node), tree.text(written))) == 1)
        patch.replace(tree, written, tree.text(written.value))
    return offer(story, "recorded_write", patch)
