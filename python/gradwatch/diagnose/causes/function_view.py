"""An in-place op on a view that a custom Function returned."""

from gradwatch.diagnose.causes.refusal import RefusedWrite
from gradwatch.trace.model import IncidentKind


class FunctionView(RefusedWrite):
    name = "function_view"
    remedies = ("data", "no_grad")

    def applies(self) -> bool:
        return self.story.kind is IncidentKind.FUNCTION_VIEW
