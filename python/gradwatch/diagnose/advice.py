"""A fix as the report offers it: its words, and a sketch in the user's own lines."""

from dataclasses import dataclass

from gradwatch.diagnose.causes import follows_backward
from gradwatch.diagnose.source.edits import Edit
from gradwatch.diagnose.story import Story
from gradwatch.trace.model import Call
from gradwatch.wording import entry, say, sentence


@dataclass(frozen=True)
class Fix:
    title: str
    effect: str
    keeps_result: bool = False
    edit: Edit | None = None
    sketch: str | None = None


def advice(story: Story, key: str, edit: Edit | None = None, **words: str) -> Fix:
    title = sentence(f"fix.{key}.title", **{**story.words, **words})
    sketch = _sketch(story, key) if entry(f"fix.{key}.sketch") else None
    return Fix(title, say(f"fix.{key}.effect"), edit=edit, sketch=sketch)


def _sketch(story: Story, key: str) -> str | None:
    """The user's own lines in the order that the choice needs."""
    calls = (story.saving_call, story.write.call if story.write else None, story.backward_call)
    saved, write, backward = (_outer_statement(story, call, calls) for call in calls)
    if not (saved and write and backward):
        return None
    shares_graph = (
        follows_backward(story)
        and story.has_several_optimizers
        and backward.endswith(".backward()")
    )
    inputs = backward[:-1] + "inputs=[...])" if shares_graph else backward
    words = {"saved_code": saved, "write_code": write, "backward_code": backward}
    return say(
        f"fix.{key}.sketch",
        **words,
        backward_inputs=inputs,
        carrier_code=", ".join(story.carrier_names[:1]),
    )


def _outer_statement(
    story: Story, call: Call | None, together: tuple[Call | None, ...]
) -> str | None:
    """The call's one-line statement in the innermost function that all the calls went through."""
    stacks = [story.sites.user_stack(other) for other in together if other]
    shared = (
        set.intersection(*({site.function for site in stack} for stack in stacks))
        if stacks
        else set()
    )
    sites = (
        site for site in (story.sites.user_stack(call) if call else ()) if site.function in shared
    )
    found = story.syntax.at(next(sites, None))
    statement = found[0].statement(found[1]) if found else None
    if found and statement and statement.lineno == statement.end_lineno:
        return found[0].text(statement)
    return None
