"""A distribution's `sample()` lies between its parameters and the loss."""

import os

from gradwatch.diagnose.causes.cut import Cut
from gradwatch.trace.cuts import GapKind
from gradwatch.trace.frames import is_torch_file

_FOLDER = os.path.join("", "distributions", "")


class CutBySampling(Cut):
    name = "cut_by_sampling"
    kinds = (GapKind.GRADIENTS_OFF, GapKind.CHOICE)

    def applies(self) -> bool:
        return super().applies() and any(
            code.co_name == "sample"
            and is_torch_file(code.co_filename)
            and _FOLDER in code.co_filename
            for code, _ in self.call.frames
        )
