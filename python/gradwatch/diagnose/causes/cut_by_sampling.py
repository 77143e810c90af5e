"""A distribution's `sample()` lies between its parameters and the loss."""

import ast
import os

from gradwatch.diagnose.causes.cut import Cut
from gradwatch.diagnose.source import switches
from gradwatch.diagnose.source.patch import Patch, as_kind, known, require
from gradwatch.diagnose.source.syntax import end_of
from gradwatch.trace.cuts import GapKind
from gradwatch.trace.frames import is_torch_file

_FOLDER = os.path.join("", "distributions", "")
_WITH_RSAMPLE = {"Distribution", "Normal", "Independent", "TransformedDistribution"}
"""The first draws by `rsample` itself, and the last two have it if what they wrap does."""


class CutBySampling(Cut):
    name = "cut_by_sampling"
    kinds = (GapKind.GRADIENTS_OFF, GapKind.CHOICE)

    def applies(self) -> bool:
        return super().applies() and bool(self._drawing_classes())

    def _drawing_classes(self) -> set[str]:
        draws = (code for code, _ in self.call.frames if code.co_name == "sample")
        own = (
            one for one in draws if is_torch_file(one.co_filename) and _FOLDER in one.co_filename
        )
        return {code.co_qualname.removesuffix(".sample") for code in own}

    def mend(self) -> Patch:
        tree, node = known(self.story.syntax.of(self.call))
        method = as_kind(as_kind(node, ast.Call).func, ast.Attribute)
        require(method.attr == "sample" and self._drawing_classes() <= _WITH_RSAMPLE)
        # Another caller may draw for the environment, or from a discrete distribution.
        training_in, backward = known(self.story.syntax.of(self.story.backward_call))
        require(tree.function(node) is training_in.function(backward))
        require(
            not switches.turning_off(self.story.syntax, self.call, known(self.incident.cut).switch)
        )
        self.require_graph_is_welcome(tree, tree.statement(node))
        line, column = end_of(method)
        start = line, column - len(method.attr)
        return Patch().splice(tree, start, start, "r")
