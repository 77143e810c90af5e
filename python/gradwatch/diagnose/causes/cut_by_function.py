"""A custom Function computed from tensors that were not among its own tensor arguments."""

from functools import cached_property
from itertools import dropwhile
from types import CodeType

from gradwatch.diagnose.causes.cut import Cut
from gradwatch.diagnose.source import switches
from gradwatch.diagnose.source.patch import known
from gradwatch.trace.cuts import GapKind
from gradwatch.trace.frames import PACKAGE_FOLDER, all_frames, is_users_file
from gradwatch.trace.sources import Site
from gradwatch.wording import say


class CutByFunction(Cut):
    name = "cut_by_function"
    kinds = (GapKind.GRADIENTS_OFF,)

    def applies(self) -> bool:
        if not (super().applies() and self._callers) or known(self.incident.cut).switch:
            return False
        return not switches.turning_off(self.story.syntax, self.call, None)

    @staticmethod
    def runs_forward(code: CodeType) -> bool:
        return code.co_name == "apply" and code.co_filename.startswith(PACKAGE_FOLDER)

    @cached_property
    def _callers(self) -> list[tuple[CodeType, int]]:
        frames = all_frames(self.call.frames, self.call.scope)
        return list(dropwhile(lambda frame: not self.runs_forward(frame[0]), frames))

    @property
    def site(self) -> Site | None:
        own = (frame for frame in self._callers if is_users_file(frame[0].co_filename))
        return next((self.story.sites.at(*frame) for frame in own), super().site)

    def cutter(self) -> str:
        return say("cut.function")
