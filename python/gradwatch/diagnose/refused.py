"""Fixes for a write that PyTorch refuses at once: to a leaf, or to a view it cannot follow."""

import re
from dataclasses import replace

from gradwatch.diagnose import edits, rewrites, syntax
from gradwatch.diagnose.advice import Fix, advice
from gradwatch.diagnose.causes import Cause
from gradwatch.diagnose.story import Story
from gradwatch.diagnose.wording import say

_BLANK = re.compile(r"[\w.]*(zeros|empty)(_like)?\(|torch\.tensor\(\[?0\.?0*\]?,")


def for_refused_write(story: Story, cause: Cause) -> list[Fix]:
    write = story.write
    found = story.syntax.of(write.call) if write else None
    edit = edits.under_no_grad(found[0], found[0].statement(found[1])) if found else None
    unrecorded = [advice(story, "no_grad", edit)]
    in_forward = write and (write.call.scope or (write.target and write.target.operands_need_grad))
    if cause is Cause.LEAF_WRITTEN and not in_forward:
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


def _drop_requires_grad(story: Story) -> list[Fix]:
    """A blank tensor that is filled with results gets its graph from them."""
    write = story.write
    made = (
        write.memory.origin if write and write.target and write.target.operands_need_grad else None
    )
    found = story.syntax.of(made) if made and syntax.is_direct(made) else None
    if not (found and _BLANK.match(found[0].text(found[1]))):
        return []
    edit = edits.without_keyword(*found, "requires_grad")
    return [advice(story, "drop_requires_grad", edit)] if edit else []
