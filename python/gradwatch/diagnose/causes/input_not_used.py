"""`autograd.grad` is asked for a tensor that the output was not computed from."""

from collections.abc import Iterable

from gradwatch.diagnose.causes.cut import LostGradient
from gradwatch.diagnose.causes.one_line import Spot
from gradwatch.diagnose.fixes.fix import Rewrite
from gradwatch.trace.model import Call, IncidentKind


class InputNotUsed(LostGradient):
    name = "input_not_used"
    caption = "cut.caption_not_used"

    def applies(self) -> bool:
        return self.story.kind is IncidentKind.UNUSED

    def headline_key(self) -> str:
        return "cut.not_used"

    @property
    def _is_weight(self) -> bool:
        node = self.story.node
        return bool(node and node.leaf and node.leaf.parameter)

    @property
    def _maker(self) -> Call | None:
        node = self.story.node
        if node is None or self._is_weight:
            return None
        return node.leaf.maker if node.leaf else node.call

    def spots(self) -> list[Spot]:
        story = self.story
        return [
            Spot(2, "cut.place.made_aside", self._maker),
            Spot(3, "cut.place.unused", story.backward_call or story.incident.refused),
        ]

    def rewrites(self) -> Iterable[Rewrite]:
        return [self.advice("weight_not_used" if self._is_weight else "input_not_used")]

    def warnings(self) -> list[tuple[str, str]]:
        return [] if self._is_weight else [self.warning("allow_unused")]
