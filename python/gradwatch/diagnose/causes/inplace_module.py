"""A module built with `inplace=True` wrote over its input, which an earlier op had saved."""

from collections.abc import Iterable

from gradwatch.diagnose.causes.overwrite import Overwrite
from gradwatch.diagnose.evidence import aliasing
from gradwatch.diagnose.fixes import copies, out_of_place
from gradwatch.diagnose.fixes.fix import Rewrite, advice
from gradwatch.diagnose.fixes.ranking import sure, when


class InplaceModule(Overwrite):
    name = "inplace_module"
    remedies = ("data", "retain_graph")

    def applies(self) -> bool:
        write = self.story.write
        return bool(write and self.story.namer.inplace_module(write.call))

    def rewrites(self) -> Iterable[Rewrite]:
        switch_off = out_of_place.module_out_of_place
        return [
            sure(switch_off),
            when(aliasing.is_given_away, switch_off),
            copies.copy_at_the_save,
            switch_off,
            advice("module_by_hand"),
        ]
