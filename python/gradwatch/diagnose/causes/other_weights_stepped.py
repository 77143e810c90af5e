"""The optimizer holds other tensors than the model uses, as after the model was copied."""

from collections.abc import Iterable

from gradwatch.diagnose.causes.cut import LostGradient
from gradwatch.diagnose.causes.one_line import Spot
from gradwatch.diagnose.fixes.fix import Rewrite
from gradwatch.diagnose.source.patch import known
from gradwatch.trace.model import IncidentKind


class OtherWeightsStepped(LostGradient):
    name = "other_weights_stepped"
    caption = "cut.caption_unstepped"

    def applies(self) -> bool:
        return self.story.kind is IncidentKind.UNREACHED and self.incident.are_unstepped

    def own_words(self) -> dict[str, str]:
        return {"step": self.step}

    def headline_key(self) -> str:
        return "cut.unstepped"

    def spots(self) -> list[Spot]:
        return [
            Spot(1, "cut.place.computed", self.story.backward_call),
            Spot(2, "cut.place.other_step", known(self.incident.starved).step),
        ]

    def rewrites(self) -> Iterable[Rewrite]:
        return [self.advice(self.name)]
