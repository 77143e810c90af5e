"""The gradients are cleared between backward and the step."""

from collections.abc import Iterable

from gradwatch.diagnose.causes.cut import LostGradient
from gradwatch.diagnose.causes.one_line import Spot
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.fixes.fix import Fix, Rewrite
from gradwatch.diagnose.source import flow
from gradwatch.diagnose.source.patch import Patch, known, only, require
from gradwatch.diagnose.source.syntax import is_after
from gradwatch.trace.model import IncidentKind
from gradwatch.wording import code


class GradientCleared(LostGradient):
    name = "gradient_cleared"
    caption = "cut.caption_cleared"

    def applies(self) -> bool:
        return self.story.kind is IncidentKind.UNREACHED and bool(self.incident.cleared_by)

    def own_words(self) -> dict[str, str]:
        clearing = self.story.namer.expression(self.incident.cleared_by)
        return {"cut": code(clearing or "zero_grad"), "step": self.step}

    def headline_key(self) -> str:
        return "cut.cleared"

    def spots(self) -> list[Spot]:
        return [
            Spot(1, "cut.place.computed", self.story.backward_call),
            Spot(2, "cut.place.cleared", self.incident.cleared_by),
            Spot(3, "cut.place.idle_step", known(self.incident.starved).step),
        ]

    def rewrites(self) -> Iterable[Rewrite]:
        return [self._before_backward, self.advice("gradient_cleared_by_hand")]

    def _before_backward(self, story: Story) -> Fix:
        require(not self.incident.has_other_passes)
        found = [known(story.syntax.of(spot.call)) for spot in self.spots()]
        tree = only({tree for tree, _ in found})
        backward, clearing, step = statements = [tree.statement(node) for _, node in found]
        require(all(one in tree.block(backward) for one in statements))
        require(is_after(clearing, backward) and is_after(step, clearing))
        changed = flow.access(s for s in tree.below(backward) if is_after(clearing, s)).changes
        require(not flow.overlap(flow.access([clearing]).reads, changed))
        lines = Patch().take_lines(tree, clearing)
        patch = Patch().insert_before(tree, backward, lines).remove(tree, [clearing])
        return self.offer(self.name, patch)
