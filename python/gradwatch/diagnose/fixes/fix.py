"""A fix as the report offers it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from gradwatch.diagnose.evidence import schedule
from gradwatch.diagnose.evidence.activations import Statement
from gradwatch.diagnose.evidence.schedule import Act
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.source.names import Namer
from gradwatch.diagnose.source.patch import Edit, Patch
from gradwatch.wording import code, sentence


@dataclass(frozen=True)
class Fix:
    title: str
    effect: str
    keeps_result: bool = False
    patch: Patch = field(default_factory=Patch)
    edits: list[Edit] = field(default_factory=list)
    caveats: tuple[str, ...] = ()
    """Sentences after its effect, which still hold when it is merged with other fixes."""


Rewrite = Callable[[Story], Fix]
"""It raises `UnsureError` where it does not apply, or cannot be shown to be right."""


def offer(
    story: Story,
    key: str,
    patch: Patch | None = None,
    *,
    keeps_result: bool = False,
    effect: str | None = None,
    **words: Any,
) -> Fix:
    """`key` names its wording. `effect` is the key of another sentence than its own."""
    words, patch = {**story.words, **words}, patch or Patch()
    title = sentence(f"fix.{key}.title", **words)
    told = sentence(f"effect.{effect}" if effect else f"fix.{key}.effect", **words)
    return Fix(title, told, keeps_result, patch, patch.edits())


def label(story: Story, statement: Statement) -> str:
    """A statement that writes, as a title names it. A whole block goes by its step or write."""
    if not hasattr(statement.node, "body"):
        return code(Namer.brief(statement.tree, statement.node))
    steps = schedule.of_kind(statement.events, Act.STEP)
    if steps:
        return code(Namer.brief(steps[0].tree, steps[0].node))
    return (
        story.words["writer"] if story.write else code(Namer.brief(statement.tree, statement.node))
    )


def advice(key: str) -> Rewrite:
    """A fix in words alone."""
    return lambda story: offer(story, key)
