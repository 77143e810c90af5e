"""Letting autograd see a mask, a scale or a branch that is applied through `.data`."""

import ast

from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.fixes import copies
from gradwatch.diagnose.fixes.fix import Fix, offer
from gradwatch.diagnose.source.arguments import arguments_on
from gradwatch.diagnose.source.patch import UnsureError, known, require
from gradwatch.diagnose.source.syntax import Tree, is_after, names_in
from gradwatch.trace.model import Node, Write

_SCALING = ("mul_", "div_", "dropout", "dropout_")
_ADDING = ("add_", "sub_")
_FILLING = ("masked_fill_", "index_fill_", "__setitem__")


def belongs_in_the_gradient(story: Story) -> bool:
    """The model goes on with the masked result. Rounding, unlike that, is meant to be skipped."""
    save, writes = story.save, story.incident.writes
    telling = [write for write in writes if write.op not in _ADDING or _adds_a_branch(story, write)]
    is_linear = all(write.op in _ADDING or _is_a_mask(story, write) for write in telling)
    if not (save and save.is_result and telling and is_linear):
        return False
    later = _later_users(story)
    is_saved_again = any(one.memory is save.memory for node in later for one in node.saves)
    return is_saved_again or bool(later and writes[0].call.scope)


def _later_users(story: Story) -> set[Node]:
    users, written = story.users.get(known(story.node), ()), known(story.write).call.time
    return {node for node in users if node.call and node.call.time > written}


def _adds_a_branch(story: Story, write: Write) -> bool:
    """To add a constant changes no gradient, and to add a difference is a way to round."""
    found = story.syntax.of(write.call)
    if not (found and write.target and write.target.operands_need_grad):
        return False
    tree, node = found
    assignments = (one for one in ast.walk(tree.function(node)) if isinstance(one, ast.Assign))
    values = [one.value for one in assignments if tree.stored_by(one) & names_in(node)]
    operands = [getattr(node, "value", None), *getattr(node, "args", ()), *values]
    return not any(isinstance(getattr(one, "op", None), ast.Sub) for one in operands)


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
    patch = copies.copy_at_the_save(story).patch
    for write in story.incident.writes:
        tree, node = known(story.syntax.of(write.call))
        given = arguments_on(story.syntax, write.call, known(story.save).address)
        written = _start_of_chain(known(next(iter(given), None)))
        require(not write.call.gradients_off)
        # A scale that is taken from the tensor itself would still be left out of the gradient.
        require(len(tree.mentions(tree.statement(node), tree.text(written))) == 1)
        if known(write.target).operands_need_grad:
            require(write.op in _ADDING and _is_first_use(story, tree, written.value))
        patch.replace(tree, written, tree.text(written.value))
    return offer(story, "recorded_write", patch)


def _is_first_use(story: Story, tree: Tree, tensor: ast.expr) -> bool:
    """A branch that is made from the tensor may be there to round it, as `q - h` is."""
    made_in, made = known(story.syntax.of(story.saving_call))
    home, end = tree.function(tensor), tree.statement(tensor)
    uses = (use for use in tree.mentions(home, tree.text(tensor)) if is_after(use, made))
    is_here = made_in.function(made) is home
    return is_here and all(use is tensor or is_after(use, end) for use in uses)


def _start_of_chain(written: ast.expr) -> ast.Attribute:
    """The `h.data` of `h.data.mul_(2).add_(1)`."""
    match written:
        case ast.Attribute(attr="data"):
            return written
        case ast.Call(ast.Attribute(receiver, method)) if method.endswith("_"):
            return _start_of_chain(receiver)
    raise UnsureError
