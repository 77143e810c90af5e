"""What the causes share in which a line cut the graph between a loss and its weights."""

import ast
from collections.abc import Iterable
from dataclasses import replace
from functools import reduce
from typing import Any, ClassVar

from gradwatch.diagnose.causes.one_line import OneLine, Spot
from gradwatch.diagnose.cuts.crossings import Crossing
from gradwatch.diagnose.cuts.incidents import CutIncident, first_before
from gradwatch.diagnose.evidence import schedule
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.fixes.fix import Fix, Rewrite
from gradwatch.diagnose.fixes.gradient_penalty import also_for_refused_call
from gradwatch.diagnose.picture.picture import Picture
from gradwatch.diagnose.source import refusals, syntax
from gradwatch.diagnose.source.names import translated
from gradwatch.diagnose.source.patch import Patch, as_kind, known, require
from gradwatch.diagnose.source.syntax import Located, Loop, Tree
from gradwatch.trace.cuts import FlatNode, FollowedPass, GapKind
from gradwatch.trace.frames import line_key
from gradwatch.trace.model import Call, IncidentKind, Node
from gradwatch.trace.sources import Site
from gradwatch.wording import code, say


class LostGradient(OneLine):
    caption = "cut.caption"

    @property
    def incident(self) -> CutIncident:
        return as_kind(self.story.incident, CutIncident)

    def leaves(self) -> list[Node]:
        incident = self.story.incident
        return incident.stranded if isinstance(incident, CutIncident) else []

    def remarks(self) -> list[str]:
        backward = self.story.incident.backward
        is_steady = isinstance(backward, FollowedPass) and not backward.was_followed
        return [say("cut.not_followed")] * is_steady

    @property
    def step(self) -> str:
        starved = self.incident.starved
        return code((starved and self.story.namer.expression(starved.step)) or "step")

    def first_use(self, blamed: Site | None) -> Spot:
        """Of the weights, unless that is on the line which is blamed."""
        leaves, story = set(self.leaves()), self.story
        users = [node.call for node in story.graph if node.call and leaves & {*node.inputs}]
        first = min(users, key=lambda call: call.time, default=None)
        return Spot(1, "cut.place.used", None if story.sites.of(first) is blamed else first)


class Cut(LostGradient):
    kinds: ClassVar[tuple[GapKind, ...]] = ()

    def applies(self) -> bool:
        incident = self.story.incident
        return isinstance(incident, CutIncident) and bool(
            incident.cut and incident.cut.kind in self.kinds
        )

    @property
    def call(self) -> Call:
        return known(known(self.incident.cut).call)

    @property
    def site(self) -> Site | None:
        return self.story.sites.of(self.call)

    def cutter(self) -> str:
        """The subject of a sentence about the cut."""
        return code(self.story.namer.expression(self.call) or translated(self.call.op))

    def own_words(self) -> dict[str, str]:
        return {"cut": self.cutter(), "step": self.step, "read": self.gradient_read}

    def headline_key(self) -> str:
        if self.story.kind in (IncidentKind.UNREACHED, IncidentKind.NO_GRADIENT):
            return f"cut.{self.story.kind.value}"
        return "cut.error" if self.leaves() else "cut.error_without_weights"

    def spots(self) -> list[Spot]:
        story = self.story
        return [
            self.first_use(self.site),
            Spot(2, "cut.place.cut", self.call, self.site),
            Spot(3, f"cut.place.{story.kind.value}", story.backward_call),
        ]

    def own_fields(self, picture: Picture) -> dict[Any, Any]:
        parts = [say("cut.stranded", count=len(self.leaves()))] if self.leaves() else []
        if starved := self.incident.starved:
            parts.append(say("cut.steps", count=starved.steps))
        return {**super().own_fields(picture), "summary": " · ".join(parts)}

    def remarks(self) -> list[str]:
        story, incident, found = self.story, self.incident, []
        for gap in [one for one in self._later_cuts() if story.sites.of(one.call) != self.site][:1]:
            found.append(say("cut.also_later", **self._told(gap.call)))
        for rival in [one for one in (*incident.rivals, *incident.beside) if one.leaves][:2]:
            key = "cut.also_frozen" if rival.head.kind is GapKind.FROZEN else "cut.also_cut"
            if rival in self.undone_too() and self.for_cut(rival).applies():
                key = "cut.also_alike"
            found.append(say(key, **self._told(first_before(rival, rival.leaves).call)))
        if incident.other_step:
            found.append(say("cut.other_step", step=self.step, **self._told(incident.other_step)))
        if story.kind is IncidentKind.UNREACHED:
            found.append(say("cut.if_meant"))
        return found

    def _later_cuts(self) -> list[Any]:
        onward = known(self.incident.crossing).onward
        later = (gap for gap in onward if gap.call and gap.call.time > self.call.time)
        return [gap for gap in later if gap.kind is not GapKind.RETURN]

    def _told(self, call: Call | None) -> dict[str, str]:
        story = self.story
        other = code(story.namer.expression(call) or "?")
        return {"other": other, "line": story.line_words(story.sites.of(call))}

    def warnings(self) -> list[tuple[str, str]]:
        key = {IncidentKind.NO_GRAPH: "requires_grad", IncidentKind.UNUSED: "allow_unused"}
        return [self.warning(key[self.story.kind])] if self.story.kind in key else []

    def rewrites(self) -> Iterable[Rewrite]:
        crossing = known(self.incident.crossing)
        if self.incident.other_step or (crossing.is_an_advantage and self.incident.starved):
            return [self.advice("own_loss")]
        if crossing.is_target and self.incident.starved:
            return [self.advice("swap_with_target")]
        return [self._mended, self.advice(f"{self.name}_by_hand")]

    def mend(self) -> Patch:
        """The edit that keeps the graph, for the kinds of cut that have one."""
        return known(None)

    def mend_all(self, cuts: "list[Cut]") -> Patch:
        return reduce(Patch.merged, (cut.mend() for cut in cuts))

    def undone_too(self) -> list[Crossing]:
        """The other cuts that the edit is for."""
        return self.incident.beside

    def for_cut(self, crossing: Crossing) -> "Cut":
        """A cause of this kind, for another cut before the same loss."""
        gap = first_before(crossing, crossing.leaves)
        return type(self)(
            Story(replace(self.incident, crossing=crossing, cut=gap), self.story.namer)
        )

    def _mended(self, story: Story) -> Fix:
        cuts = [self, *map(self.for_cut, self.undone_too())]
        for cut in cuts:
            require(cut.applies())
            cut.require_sole_cut()
        return also_for_refused_call(story, self.offer(self.name, self.mend_all(cuts)))

    def require_sole_cut(self) -> None:
        """That to undo it gives the stranded weights their gradient, and does nothing else."""
        incident, story = self.incident, self.story
        crossing = known(incident.crossing)
        require(incident.stranded and incident.strands_all and crossing.is_last)
        require({*incident.rivals} <= {*self.undone_too()})
        require(not (incident.stepped or self._later_cuts()))
        # Of several on one line, one may be meant. Numbers are followed one by one.
        require(
            not incident.beside or crossing.is_at_a_leaf or crossing.head.kind is GapKind.NUMBER
        )
        require(not (crossing.is_also_a_factor or incident.is_needed_elsewhere))
        require(not (story.kind is IncidentKind.NO_GRADIENT and self._are_for_another_loss()))
        require(not any(isinstance(one, FlatNode) for one in (*crossing.behind, *crossing.above)))
        # A graph that is made once, and then met by several passes, must stay cut.
        began = min(node.call.time for node in (*crossing.behind, *crossing.members) if node.call)
        earlier = [run.call for run in known(incident.backward).earlier]
        if incident.is_own_loss:  # a critic's pass before it has left that graph alone
            earlier = [call for call in earlier if line_key(call) == line_key(story.backward_call)]
        require(all(call.time < began for call in earlier))
        require(self.loops(story.backward_call) <= self.loops(self.call))

    def _are_for_another_loss(self) -> bool:
        """Their optimizer is not the next to step, as a generator's is not after its critic."""
        training = self.story.training
        stepped = schedule.weights_in(training.steps) or frozenset()
        others = (one.leaf for one in self.incident.stranded if one.leaf not in stepped)
        return any(map(training.is_in_an_optimizer, others))

    def loops(self, call: Call | None) -> set[Loop]:
        return {loop for tree, node in self.expressions_around(call) for loop in tree.loops(node)}

    def expressions_around(self, call: Call | None) -> list[tuple[Tree, Located]]:
        """The user's own that were running during the call, innermost first."""
        story = self.story
        return [*filter(None, map(story.syntax.at, story.sites.user_stack(known(call))))]

    def expression(self) -> tuple[Tree, Located]:
        """The user's own expression that made the cut, if its value has only that one use."""
        require(syntax.is_direct(self.call))
        tree, node = known(self.story.syntax.of(self.call))
        self.require_graph_is_welcome(tree, tree.statement(node))
        return tree, node

    def require_graph_is_welcome(self, tree: Tree, statement: ast.stmt) -> None:
        turns = self.loops(self.story.backward_call).intersection(tree.loops(statement))
        require(not any(refusals.is_carried_round(statement, loop) for loop in turns))
        is_at_a_leaf = known(self.incident.crossing).is_at_a_leaf  # which would cease to be one
        require(not (is_at_a_leaf and refusals.renews_an_attribute(tree, statement)))
        # With no graph at all, nothing recorded shows where the values meet again.
        is_bare = self.story.kind is IncidentKind.NO_GRAPH
        require(not (is_bare and refusals.meets_itself(tree, statement)))
        require(refusals.is_graph_welcome(tree, statement))
