"""The tensor that backward starts from has no graph, and no cut was seen."""

from collections.abc import Iterable

from gradwatch.diagnose.causes.cut import LostGradient
from gradwatch.diagnose.causes.one_line import Spot
from gradwatch.diagnose.fixes.fix import Rewrite
from gradwatch.trace.model import IncidentKind


class NoGraph(LostGradient):
    name = "no_graph"
    remedies = ("requires_grad",)
    caption = "cut.caption_no_graph"

    def applies(self) -> bool:
        return self.story.kind is IncidentKind.NO_GRAPH

    def headline_key(self) -> str:
        return "cut.no_graph"

    def spots(self) -> list[Spot]:
        story = self.story
        return [
            Spot(2, "cut.place.made_without_graph", story.saving_call),
            Spot(3, "cut.place.no_graph", story.backward_call or story.incident.refused),
        ]

    def rewrites(self) -> Iterable[Rewrite]:
        return [self.advice("no_graph")]
