"""A reentrant checkpoint's own pass freed a graph that the rest of the same backward needs."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

from gradwatch.diagnose.captions import captions
from gradwatch.diagnose.causes.cause import Cause
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.fixes.fix import Fix, Rewrite, offer
from gradwatch.diagnose.picture.picture import Picture
from gradwatch.diagnose.places import Places
from gradwatch.diagnose.source import edits
from gradwatch.diagnose.source.patch import Patch, known
from gradwatch.format import types as fmt
from gradwatch.trace.model import REENTRANT_CHECKPOINT_OP, Call, Node
from gradwatch.wording import code, say


def _freeing_checkpoint(story: Story) -> Call | None:
    return known(story.incident.previous_pass).run_for


def _shared(story: Story) -> Node | None:
    """The outer pass has no new graph, at whose edge the shared result would show."""
    return next((old for old, new in story.handovers if new), story.node)


class _Places(Places):
    def to_json(self) -> list[fmt.Place]:
        story, shared = self.story, _shared(self.story)
        made = self.picture.replay.made.get(shared) if shared else None
        return [
            self._place(1, "built", "", shared.call if shared else None, made),
            self._place(2, "freed", say("recomputed.by_own_pass"), _freeing_checkpoint(story)),
            super().to_json()[-1],
        ]


class CheckpointsShareGraph(Cause):
    name = "checkpoints_share_graph"
    places = _Places

    def applies(self) -> bool:
        return self.story.is_freed_by_inner_pass and bool(self._checkpoints)

    @cached_property
    def _checkpoints(self) -> list[Call]:
        """The one that freed the graph, and the one that needed it, unless that was none."""
        incident = self.story.incident
        passes = known(incident.previous_pass), known(incident.backward).run
        calls = [run.run_for for run in passes if run.outer]
        found = [call for call in calls if call and call.op == REENTRANT_CHECKPOINT_OP]
        return found if found == calls else []

    def headline_key(self) -> str:
        return "recomputed.freed"

    @cached_property
    def words(self) -> dict[str, str]:
        story, shared = self.story, _shared(self.story)
        if story.carrier_names or shared is None:
            return story.words
        name = story.namer.nearest_label(shared, lambda node: story.users.get(node, ()))
        return story.words | ({"carrier": code(name)} if name else {})

    def own_fields(self, picture: Picture) -> dict[Any, Any]:
        told: fmt.Captions = {
            **captions(self.story, picture),
            "node": say("recomputed.caption.freed"),
            "writer": say("recomputed.caption.checkpoint"),
            "writer_detail": say("recomputed.caption.own_pass"),
        }
        return {"captions": told}

    def rewrites(self) -> Iterable[Rewrite]:
        return [self._one_pass_for_all, self._as_argument]

    def _as_argument(self, story: Story) -> Fix:
        return offer(story, "shared_as_argument", carrier=self.words["carrier"])

    def _one_pass_for_all(self, story: Story) -> Fix:
        patch = Patch()
        for tree, node in {known(story.syntax.of(call)) for call in self._checkpoints}:
            edits.make_non_reentrant(patch, tree, node)
        return offer(story, "one_pass_for_all", patch, keeps_result=True)
