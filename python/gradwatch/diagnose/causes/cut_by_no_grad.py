"""A part of the forward pass ran with gradients off."""

import ast
from functools import cached_property

from gradwatch.diagnose.causes.cut import Cut, require_graph_is_welcome
from gradwatch.diagnose.source import switches
from gradwatch.diagnose.source.patch import Patch, as_kind, known, only, require
from gradwatch.trace.cuts import GapKind
from gradwatch.trace.sources import Site
from gradwatch.wording import code, say, shorten


class CutByNoGrad(Cut):
    name = "cut_by_no_grad"
    kinds = (GapKind.GRADIENTS_OFF,)

    @cached_property
    def switch(self) -> switches.Switch | None:
        return switches.around(self.story.syntax, self.call, switches.TURN_GRADIENTS_OFF)

    @property
    def site(self) -> Site | None:
        return self.switch.within if self.switch else super().site

    def cutter(self) -> str:
        if self.switch is None:
            return say("cut.gradients_off", call=super().cutter())
        switch = code(shorten(self.switch.tree.text(self.switch.expression)))
        return say("cut.switch", switch=switch, line=self.story.line_words(self.switch.site))

    def remarks(self) -> list[str]:
        return ([] if self.switch else [say("cut.no_switch")]) + super().remarks()

    def mend(self) -> Patch:
        """A block of one assignment is there for that alone. A function has other callers."""
        _, tree, holder, _ = switch = known(self.switch)
        block = as_kind(holder, ast.With)
        require(len(block.items) == 1 and switches.name_of(switch.expression) == "no_grad")
        statement = as_kind(only(block.body), ast.Assign)
        require_graph_is_welcome(tree, statement)
        lines = Patch().take_lines(tree, statement)
        return Patch().insert_before(tree, block, lines).remove(tree, [block])
