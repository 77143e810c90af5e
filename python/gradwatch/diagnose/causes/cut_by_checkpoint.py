"""What a reentrant checkpoint computed got no graph, as when no input requires grad."""

from types import CodeType

from gradwatch.diagnose.causes.cut_by_function import CutByFunction
from gradwatch.diagnose.cuts.crossings import Crossing
from gradwatch.diagnose.source import edits
from gradwatch.diagnose.source.patch import Patch, known
from gradwatch.trace.frames import is_torch_file
from gradwatch.wording import say


class CutByCheckpoint(CutByFunction):
    name = "cut_by_checkpoint"

    @staticmethod
    def runs_forward(code: CodeType) -> bool:
        return code.co_qualname == "CheckpointFunction.forward" and is_torch_file(code.co_filename)

    def cutter(self) -> str:
        return say("cut.checkpoint")

    def undone_too(self) -> list[Crossing]:
        others = (*self.incident.beside, *self.incident.rivals)
        return [one for one in others if self.for_cut(one).applies()]

    def require_sole_cut(self) -> None:
        """The other kind of checkpoint computes the same, so it is right wherever this one is."""

    def mend(self) -> Patch:
        return edits.make_non_reentrant(Patch(), *known(self.story.syntax.at(self.site)))
