"""What the causes share in which backward ran code again, and that went another way."""

import ast
from functools import cached_property
from typing import Any

from gradwatch.diagnose.captions import captions
from gradwatch.diagnose.causes.cause import Cause
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.fixes.fix import Rewrite, advice
from gradwatch.diagnose.picture.picture import Picture
from gradwatch.diagnose.places import Places
from gradwatch.diagnose.source import names, syntax
from gradwatch.diagnose.source.patch import known
from gradwatch.format import types as fmt
from gradwatch.trace.differences import Difference, Differs, Operand
from gradwatch.trace.model import Call, IncidentKind
from gradwatch.wording import code, say


def _tensor(story: Story, operand: Operand | None, call: Call | None) -> str | None:
    if operand is None:
        return None
    memory, namer = operand.memory, story.namer
    name = namer.owned(memory, operand.region.offset) or memory.variable
    name = name or namer.assigned(memory.origin, memory.address) or namer.argument(call, memory)
    return name and code(name)


def _call(story: Story, call: Call) -> str:
    """The user's expression, unless that makes many calls."""
    is_own = story.syntax.value_of(call) and len(syntax.library_scopes(call)) < 2
    if is_own and (expression := story.namer.expression(call)):
        return code(expression)
    op, module = code(names.op_name(call.op)), story.namer.within(call)
    return say("recomputed.call_in", op=op, module=code(module)) if module else op


def _words(story: Story) -> dict[str, str]:
    found = known(story.incident.difference)
    call = known(found.call)
    then = code(found.first_text) if found.first_text else None
    now = code(found.text_again) if found.text_again else None
    old = _tensor(story, found.first_operand, found.first)
    new = _tensor(story, found.operand_again, found.again)
    if found.first_operand and found.operand_again and old in (new, None) and not then:
        is_part = found.first_operand.memory is found.operand_again.memory
        key = ("other_part" if is_part else "other_of_that_name") if old else None
        new = say(f"recomputed.{key}", name=old) if key else new
    function = found.start.op.removesuffix(".apply") if found.start else "?"
    repeater = "checkpoint" if found.is_checkpoint else "function"
    return {
        **story.words,
        "call": _call(story, call),
        "repeater": say(f"recomputed.{repeater}", name=code(function)),
        "read": old or new or say("words.a_tensor"),
        "then": then or old or say("recomputed.one_tensor"),
        "now": now or new or say("recomputed.another_tensor"),
    }


class _Places(Places):
    def to_json(self) -> list[fmt.Place]:
        story, words = self.story, _words(self.story)
        found = known(story.incident.difference)
        texts = [say(f"recomputed.{found.kind}.{when}", **words) for when in ("first", "again")]
        made = self.picture.replay.made.get(story.node) if story.node else None
        visit = self.picture.replay.visit(story.node, story.incident.backward)
        end = "used" if story.kind is IncidentKind.SILENT else "refused"
        return [
            self._place(1, "recomputed.first", texts[0], found.first or found.start, made),
            self._place(2, "recomputed.again", texts[1], found.again or found.start),
            self._place(3, end, say(f"recomputed.{end}"), story.backward_call, visit),
        ]

    def _callers(self, call: Call | None) -> list[fmt.Site | None]:
        """The way from the checkpoint's call tells which of several it was."""
        found = known(self.story.incident.difference)
        is_first = call is not None and call is found.first
        stack = self.story.sites.user_stack(call) if call and is_first else []
        start = self.story.sites.of(found.start)
        return [self.tables.site(start)] if start in stack[1:] else []


class Recomputed(Cause):
    places = _Places

    @cached_property
    def difference(self) -> Difference:
        return known(self.story.incident.difference)

    @cached_property
    def words(self) -> dict[str, str]:
        return _words(self.story)

    def random_draws(self) -> list[Rewrite]:
        """If the checkpointed code that made the call draws from Python's or NumPy's generator."""
        story, found = self.story, self.difference
        outside = story.sites.user_stack(found.start) if found.start else []
        inside = (site for site in story.sites.user_stack(known(found.call)) if site not in outside)
        functions = (
            tree.function(node) for tree, node in filter(None, map(story.syntax.at, inside))
        )
        calls = (node for one in functions for node in ast.walk(one) if isinstance(node, ast.Call))
        owners = {syntax.last_name(getattr(call.func, "value", None)) for call in calls}
        is_explained = self._may_be_a_cache or found.first_text.startswith("training=")
        draws = found.is_checkpoint and "random" in owners and not is_explained
        return [advice("preserve_random_state"), advice("draw_outside")] if draws else []

    @property
    def _may_be_a_cache(self) -> bool:
        return self.difference.kind is Differs.FORM or known(self.difference.call).op == "cat"

    def headline_key(self) -> str:
        return f"recomputed.{self.difference.kind}"

    def own_fields(self, picture: Picture) -> dict[Any, Any]:
        told: fmt.Captions = {
            **captions(self.story, picture),
            "node": say("recomputed.caption.node"),
            "writer": say("recomputed.caption.writer"),
            "writer_detail": say(f"recomputed.{self.difference.kind}.caption"),
            "writes": say("recomputed.caption.writes"),
        }
        return {"captions": told}
