"""A view that was made under `no_grad` is written with gradients on."""

from collections.abc import Iterable

from gradwatch.diagnose.causes.refusal import RefusedWrite, write_under_no_grad
from gradwatch.diagnose.fixes.fix import Rewrite
from gradwatch.trace.model import IncidentKind


class NoGradView(RefusedWrite):
    name = "no_grad_view"
    remedies = ("data",)

    def applies(self) -> bool:
        return self.story.kind is IncidentKind.NO_GRAD_VIEW

    def rewrites_of_own_write(self) -> Iterable[Rewrite]:
        return [*super().rewrites_of_own_write(), write_under_no_grad]
