"""Letting autograd see a mask or a scale that the forward pass applies through `.data`."""

import ast

from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.fixes import copies
from gradwatch.diagnose.fixes.fix import Fix, offer
from gradwatch.diagnose.source.arguments import arguments_on
from gradwatch.diagnose.source.patch import as_kind, known, require
from gradwatch.trace.model import Write

_MASKING = ("mul_", "div_", "masked_fill_", "index_fill_", "fill_", "zero_", "__setitem__")


def belongs_in_the_gradient(story: Story) -> bool:
    """The model goes on with the masked result. Rounding, unlike that, is meant to be skipped."""
    save, writes = story.save, story.incident.writes
    if not (save and save.is_result and all(map(_is_a_mask, writes))):
        return False
    users = story.users.get(known(story.node), ())
    later = [node for node in users if node.call and node.call.time > writes[0].call.time]
    is_saved_again = any(one.memory is save.memory for node in later for one in node.saves)
    return is_saved_again or bool(later and writes[0].call.scope)


def _is_a_mask(write: Write) -> bool:
    is_pasted = write.op == "__setitem__" and any(write.call.arguments[2:])
    return write.op in _MASKING and not is_pasted


def without_data(story: Story) -> Fix:
    """The writes go to a copy, which no node has saved."""
    require(all(known(one.save).is_result for one in story.incident.also))
    patch = copies.copy_at_the_save(story).patch
    for call in dict.fromkeys(write.call for write in story.incident.writes):
        tree, node = known(story.syntax.of(call))
        given = arguments_on(story.syntax, call, known(story.save).address)
        written = as_kind(known(next(iter(given), None)), ast.Attribute)
        require(written.attr == "data" and not call.gradients_off)
        # A scale that is taken from the tensor itself would still be left out of the gradient.
        require(tree.text(tree.statement(node)).count(".data") == 1)
        patch.replace(tree, written, tree.text(written.value))
    return offer(story, "recorded_write", patch)
