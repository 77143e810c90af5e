"""A reentrant checkpoint's own pass freed a graph that the rest of the same backward needs."""

from collections.abc import Iterable
from functools import cached_property

from gradwatch.diagnose.causes.cause import Cause
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.fixes.fix import Fix, Rewrite, offer
from gradwatch.diagnose.source import edits
from gradwatch.diagnose.source.patch import Patch, known
from gradwatch.trace.model import REENTRANT_CHECKPOINT_OP, Call, IncidentKind
from gradwatch.wording import code


class CheckpointsShareGraph(Cause):
    name = "checkpoints_share_graph"

    def applies(self) -> bool:
        return self.story.kind is IncidentKind.FREED and bool(self._checkpoints)

    @cached_property
    def _checkpoints(self) -> list[Call]:
        """The one that freed the graph, and the one that needed it, unless that was none."""
        freeing, failing = self.story.incident.previous_pass, self.story.incident.backward
        if not (freeing and failing and freeing.outermost is failing.run.outermost):
            return []
        calls = [run.run_for for run in (freeing, failing.run) if run.outer]
        found = [call for call in calls if call and call.op == REENTRANT_CHECKPOINT_OP]
        return found if found == calls else []

    def headline_key(self) -> str:
        return "recomputed.freed"

    @cached_property
    def words(self) -> dict[str, str]:
        """The outer pass has no new graph, at whose edge the shared result would show."""
        story = self.story
        if story.carrier_names or not story.node:
            return story.words
        name = story.namer.nearest_label(story.node, lambda node: story.users.get(node, ()))
        return story.words | ({"carrier": code(name)} if name else {})

    def rewrites(self) -> Iterable[Rewrite]:
        return [self._one_pass_for_all, self._as_argument]

    def _as_argument(self, story: Story) -> Fix:
        return offer(story, "shared_as_argument", carrier=self.words["carrier"])

    def _one_pass_for_all(self, story: Story) -> Fix:
        patch = Patch()
        for tree, node in {known(story.syntax.of(call)) for call in self._checkpoints}:
            edits.make_non_reentrant(patch, tree, node)
        return offer(story, "one_pass_for_all", patch, keeps_result=True)
