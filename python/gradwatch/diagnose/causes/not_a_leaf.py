"""A computed tensor is taken for a leaf: its `.grad` is read, or it is meant to be trained."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

from gradwatch.diagnose.causes.one_line import OneLine, Spot
from gradwatch.diagnose.cuts.incidents import CutIncident
from gradwatch.diagnose.evidence import stand_ins
from gradwatch.diagnose.evidence.stand_ins import StandIn
from gradwatch.diagnose.fixes import new_leaf
from gradwatch.diagnose.fixes.fix import Rewrite, advice
from gradwatch.diagnose.picture.picture import Picture
from gradwatch.diagnose.source.patch import known
from gradwatch.trace.model import GRADIENT_OP, IncidentKind, Node
from gradwatch.wording import code, say


class NotALeaf(OneLine):
    name = "not_a_leaf"
    caption = "not_leaf.caption"

    def applies(self) -> bool:
        story = self.story
        if story.kind is IncidentKind.FREED:
            return bool(self._stand_ins)
        is_untrained = story.kind is IncidentKind.UNREACHED
        return story.kind is IncidentKind.NOT_LEAF or (
            is_untrained and not isinstance(story.incident, CutIncident)
        )

    @cached_property
    def _stand_ins(self) -> list[StandIn]:
        return stand_ins.of(self.story)

    @property
    def _node(self) -> Node:
        return self._stand_ins[0].node if self._stand_ins else known(self.story.node)

    @property
    def _symptom(self) -> str:
        if refused := self.story.incident.refused:
            return "no_grad" if refused.op == GRADIENT_OP else "refused"
        return self.story.kind.value

    def headline_key(self) -> str:
        return f"not_leaf.{self._symptom}"

    def leaves(self) -> list[Node]:
        return [one.leaf for one in self._stand_ins[:1]]

    def own_words(self) -> dict[str, str]:
        namer = self.story.namer
        name, maker = namer.label(self._node), namer.expression(self._node.call)
        if not name and self._stand_ins and self._stand_ins[0].is_reassigned:
            name = self._stand_ins[0].tree.text(self._stand_ins[0].given)
        return {
            "name": code(name) if name else say("not_leaf.unnamed"),
            "maker": code(maker) if maker else say("not_leaf.unwatched"),
            "use": self.gradient_read,
        }

    def explanation(self) -> list[str]:
        own = [say("not_leaf.stands_in", **self.words)] if self._stand_ins else []
        return [*super().explanation(), *own]

    def spots(self) -> list[Spot]:
        use = self.story.incident.refused or self.story.backward_call
        return [
            Spot(2, "not_leaf.place.computed", self._node.call),
            Spot(3, f"not_leaf.place.{self._symptom}", use),
        ]

    def own_fields(self, picture: Picture) -> dict[Any, Any]:
        fields = super().own_fields(picture)
        fields["writes"][0]["node"] = picture.ids.get(self._node)  # another may have raised
        return fields

    def rewrites(self) -> Iterable[Rewrite]:
        if self._stand_ins:
            return new_leaf.rewrites(self.story, self._stand_ins)
        return [advice("retain_grad" if self._symptom == "no_grad" else "optimize_the_source")]

    def warnings(self) -> list[tuple[str, str]]:
        return [self.warning("detach_stand_in")] * bool(self._stand_ins)
