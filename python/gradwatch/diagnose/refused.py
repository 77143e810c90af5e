"""Fixes for a write that PyTorch refuses at once: to a leaf, or to a view it cannot follow."""

import ast
import re
from dataclasses import replace

from gradwatch.diagnose import rewrites
from gradwatch.diagnose.advice import Fix, advice
from gradwatch.diagnose.causes import Cause
from gradwatch.diagnose.source import edits, syntax
from gradwatch.diagnose.story import Story
from gradwatch.wording import say

_BLANK = re.compile(r"[\w.]*(zeros|empty)(_like)?\(|torch\.tensor\(\[?0\.?0*\]?,")


def for_refused_write(story: Story, cause: Cause) -> list[Fix]:
    write = story.write
    found = story.syntax.of(write.call) if write else None
    edit = edits.under_no_grad(found[0], found[0].statement(found[1])) if found else None
    unrecorded = [advice(story, "no_grad", edit)]
    if cause is Cause.LEAF_WRITTEN and _sets_a_weight(story):
        return unrecorded
    by_module = write is not None and story.namer.inplace_module(write.call) is not None
    effect = say("effect.new_output" if by_module else "effect.new_tensor")
    rewritten = rewrites.at_the_write(story)
    offers = [replace(fix, effect=effect, keeps_result=False) for fix in rewritten]
    if by_module:
        return offers or [advice(story, "module_by_hand")]
    if cause is Cause.MULTI_OUTPUT_VIEW:
        return [*offers, advice(story, "write_to_base")]
    if cause is Cause.LEAF_WRITTEN:
        return _drop_requires_grad(story) + offers or [advice(story, "new_name"), *unrecorded]
    offers = offers or [advice(story, "copy_by_hand")]
    return offers + (unrecorded if cause is Cause.NO_GRAD_VIEW else [])


def _sets_a_weight(story: Story) -> bool:
    """Whether a write to a leaf updates or initialises it, and is no part of a forward pass."""
    write = story.write
    if write is None or write.target is None:
        return True
    target = write.target
    if write.call.scope or (target.operands_need_grad and _is_renamed(story)):
        return False
    is_trained = target.has_grad or target.parameter or target.from_itself or _is_optimized(story)
    return is_trained or not target.operands_need_grad


def _is_renamed(story: Story) -> bool:
    """The leaf was put under another name, as in `out = bias`, to go on computing with it."""
    found = rewrites.written_name(story)
    if found is None:
        return False
    tree, write, name = found
    assignments = (n for n in ast.walk(tree.function(write)) if isinstance(n, ast.Assign))
    return any(
        tree.text(n.targets[0]) == name.id and syntax.is_reference(n.value) for n in assignments
    )


def _is_optimized(story: Story) -> bool:
    """Going by the text, since the optimizer may not be built yet."""
    site, name = story.site_of_write(story.write), re.escape(story.base.plain)
    use = rf"\b{name}\.grad\b|(optim\.\w+|Adam\w*|SGD)\(.*\b{name}\b"
    return site is not None and re.search(use, site.source.compiled) is not None


def _drop_requires_grad(story: Story) -> list[Fix]:
    """A blank tensor that is filled with results gets its graph from them."""
    write = story.write
    made = (
        write.memory.origin if write and write.target and write.target.operands_need_grad else None
    )
    found = story.syntax.of(made) if made and syntax.is_direct(made) else None
    if not (found and _BLANK.match(found[0].text(found[1]))) or _is_optimized(story):
        return []
    edit = edits.without_keyword(*found, "requires_grad")
    return [advice(story, "drop_requires_grad", edit)] if edit else []
