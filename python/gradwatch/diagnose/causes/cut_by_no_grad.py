"""A part of the forward pass ran with gradients off."""

import ast
from collections.abc import Iterable
from functools import cached_property

from gradwatch.diagnose.causes.cut import Cut
from gradwatch.diagnose.causes.one_line import Spot
from gradwatch.diagnose.evidence import model_settings, schedule
from gradwatch.diagnose.evidence.schedule import Act
from gradwatch.diagnose.fixes.fix import Rewrite
from gradwatch.diagnose.source import switches
from gradwatch.diagnose.source.patch import Patch, as_kind, known, only, require
from gradwatch.trace.cuts import GapKind
from gradwatch.trace.model import Call, IncidentKind
from gradwatch.trace.sources import Site
from gradwatch.wording import code, say, shorten


class CutByNoGrad(Cut):
    name = "cut_by_no_grad"
    kinds = (GapKind.GRADIENTS_OFF,)

    @cached_property
    def switch(self) -> switches.Switch | None:
        return switches.turning_off(self.story.syntax, self.call, known(self.incident.cut).switch)

    @cached_property
    def _recorded(self) -> Call | None:
        """The user's `set_grad_enabled(False)` that was in force, unless it heads a block."""
        call = known(self.incident.cut).switch
        found = self.story.syntax.of(call)
        return call if found and not isinstance(found[0].statement(found[1]), ast.With) else None

    @property
    def _statement(self) -> Call | None:
        """That one is to blame, unless a block had gradients off as well."""
        return None if self.switch else self._recorded

    @property
    def site(self) -> Site | None:
        return self.switch.within if self.switch else super().site

    def cutter(self) -> str:
        if self._statement:
            told = self._told(self._statement)
            return say("cut.switch", switch=told["other"], line=told["line"])
        if self.switch is None:
            return say("cut.gradients_off", call=super().cutter())
        switch = code(shorten(self.switch.tree.text(self.switch.expression)))
        return say("cut.switch", switch=switch, line=self.story.line_words(self.switch.site))

    def spots(self) -> list[Spot]:
        used, cut, end = super().spots()
        if self._statement:
            cut = cut._replace(call=self._statement, site=None)
        return [used, cut, end]

    def remarks(self) -> list[str]:
        if self.switch:
            return super().remarks()
        key = "cut.left_off" if self._statement else "cut.no_switch"
        return [say(key, **self._told(self.call)), *super().remarks()]

    def rewrites(self) -> Iterable[Rewrite]:
        if self.switch:
            return (
                [self.advice("stray_backward")] if self._may_be_validation else super().rewrites()
            )
        return [self.advice("undo_switch" if self._statement else "gradients_off_elsewhere")]

    @property
    def _may_be_validation(self) -> bool:
        """An earlier line trains these weights, or their model is in evaluation mode."""
        story, call = self.story, self.story.backward_call or self.call
        if not (story.kind is IncidentKind.NO_GRAPH and call.op == "backward" and self.call.scope):
            return False
        inputs = (
            one for one in known(self.incident.crossing).leaves if not known(one.leaf).parameter
        )
        leaves = frozenset(one.leaf for one in (*self.leaves(), *inputs) if one.leaf)
        so_far = [s for one in story.activations[::-1] for s in one.statements[: one.running.index]]
        steps = schedule.of_kind((event for one in so_far for event in one.events), Act.STEP)
        served = model_settings.evaluating(so_far, leaves).union(*(s.weights or () for s in steps))
        # Any other leaf, a generator's weight or an attack's input, waits for this very gradient.
        return leaves <= served and any(map(story.training.is_in_an_optimizer, leaves))

    def mend(self) -> Patch:
        """The values may go through several blocks in a row."""
        gaps, patch = known(self.incident.crossing).members, Patch()
        found = [
            known(switches.turning_off(self.story.syntax, known(g.call), g.switch)) for g in gaps
        ]
        for switch in {one.holder: one for one in (known(self.switch), *found)}.values():
            self._take_out(patch, switch)
        return patch

    def _take_out(self, patch: Patch, switch: switches.Switch) -> None:
        """A block of one assignment is there for that alone. A function has other callers."""
        _, tree, holder, _ = switch
        block = as_kind(holder, ast.With)
        require(len(block.items) == 1 and switches.name_of(switch.expression) == "no_grad")
        statement = as_kind(only(block.body), ast.Assign)
        self.require_graph_is_welcome(tree, statement)
        lines = Patch().take_lines(tree, statement)
        patch.insert_before(tree, block, lines).remove(tree, [block])
