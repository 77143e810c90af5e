"""A result of an earlier step, stage or cell still carries its graph."""

from collections.abc import Iterable

from gradwatch.diagnose.causes.old_graph import OldGraph
from gradwatch.diagnose.evidence import stand_ins
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.fixes import new_leaf, out_of_place, strategies
from gradwatch.diagnose.fixes.fix import Rewrite
from gradwatch.diagnose.fixes.ranking import when
from gradwatch.trace.model import IncidentKind


class GraphCarriedOver(OldGraph):
    name = "graph_carried_over"
    remedies = ("retain_graph_carried", "downgrade", "data")

    def applies(self) -> bool:
        story = self.story
        return story.is_repeated or (story.is_weight and story.feeds_another_model)

    def headline_key(self) -> str:
        return "latent" if self.story.kind is IncidentKind.LATENT else "carried"

    def explanation(self) -> list[str]:
        return [*self.what_happened(), *self.why_it_was_saved()]

    def rewrites(self) -> Iterable[Rewrite]:
        if found := stand_ins.of(self.story):
            return new_leaf.rewrites(self.story, found)
        switch_off = when(_is_by_modules_alone, out_of_place.module_out_of_place)
        return [*strategies.FOR_AN_OLD_GRAPH, switch_off, *strategies.OLD_GRAPH_ADVICE]


def _is_by_modules_alone(story: Story) -> bool:
    """No step has come between, so the passes may be meant to share that graph."""
    training = story.training
    writers = (story.namer.inplace_module(one.call) for one in training.spoiling_writes)
    is_worn = any(training.is_freed(n) or training.used_old_weights(n) for n in training.running)
    return all(writers) and not is_worn
