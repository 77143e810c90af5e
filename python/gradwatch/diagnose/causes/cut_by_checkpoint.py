"""What a reentrant checkpoint computed got no graph, as when no input requires grad."""

from functools import cached_property
from itertools import dropwhile
from types import CodeType

from gradwatch.diagnose.causes.cut import Cut
from gradwatch.diagnose.source import edits, switches
from gradwatch.diagnose.source.patch import Patch, known
from gradwatch.trace.cuts import GapKind
from gradwatch.trace.frames import all_frames, is_torch_file, is_users_file
from gradwatch.trace.sources import Site
from gradwatch.wording import say


class CutByCheckpoint(Cut):
    name = "cut_by_checkpoint"
    kinds = (GapKind.GRADIENTS_OFF,)

    def applies(self) -> bool:
        if not (super().applies() and self._callers):
            return False
        return not switches.around(self.story.syntax, self.call, switches.TURN_GRADIENTS_OFF)

    @cached_property
    def _callers(self) -> list[tuple[CodeType, int]]:
        frames = all_frames(self.call.frames, self.call.scope)
        return list(dropwhile(lambda frame: not _runs_a_segment(frame[0]), frames))

    @property
    def site(self) -> Site | None:
        own = (frame for frame in self._callers if is_users_file(frame[0].co_filename))
        return next((self.story.sites.at(*frame) for frame in own), super().site)

    def cutter(self) -> str:
        return say("cut.checkpoint")

    def require_sole_cut(self) -> None:
        """The other kind of checkpoint computes the same, so it is right wherever this one is."""

    def mend(self) -> Patch:
        return edits.make_non_reentrant(Patch(), *known(self.story.syntax.at(self.site)))


def _runs_a_segment(code: CodeType) -> bool:
    return code.co_qualname == "CheckpointFunction.forward" and is_torch_file(code.co_filename)
