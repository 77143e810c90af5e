"""Every way from the loss to some weights leads through a node such as `round`'s."""

from collections.abc import Iterable

from gradwatch.diagnose.causes.cut import LostGradient
from gradwatch.diagnose.causes.one_line import Spot
from gradwatch.diagnose.fixes.fix import Rewrite
from gradwatch.diagnose.source import names
from gradwatch.trace.model import IncidentKind
from gradwatch.wording import code, say

_FIXES = {"normal": "draw_as_a_sum", "bernoulli": "draw_smoothly", "poisson": "draw_smoothly"}


class ZeroSlope(LostGradient):
    name = "zero_slope"
    caption = "cut.caption_zero_slope"

    def applies(self) -> bool:
        return self.story.kind is IncidentKind.UNREACHED and self.incident.cut is None

    def own_words(self) -> dict[str, str]:
        flat = self.story.namer.expression(self.story.saving_call)
        return {"cut": code(flat) if flat else self.story.words["op"], "step": self.step}

    def headline_key(self) -> str:
        return "cut.zero_slope"

    def spots(self) -> list[Spot]:
        story = self.story
        return [
            self.first_use(story.sites.of(story.saving_call)),
            Spot(2, "cut.place.zero_slope", story.saving_call),
            Spot(3, "cut.place.zeros_passed", story.backward_call),
        ]

    def remarks(self) -> list[str]:
        return [say("cut.if_meant")]

    def rewrites(self) -> Iterable[Rewrite]:
        op = names.forward_name(self.story.node) if self.story.node else ""
        return [self.advice(_FIXES.get(op, "straight_through"))]
