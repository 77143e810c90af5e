"""A view that autograd cannot follow is used after its base was written."""

from collections.abc import Iterable

from gradwatch.diagnose.causes.cause import Cause
from gradwatch.diagnose.fixes.fix import Rewrite, advice
from gradwatch.trace.model import IncidentKind


class StaleView(Cause):
    name = "stale_view"
    remedies = ("data",)

    def applies(self) -> bool:
        # Under DataParallel the weights are such views, and a step before backward ends here too.
        is_early_step = self.story.is_by_step and self.story.node is not None
        return self.story.kind is IncidentKind.STALE_VIEW and not is_early_step

    def headline_key(self) -> str:
        return "stale_view" if self.story.write else "bare"

    def rewrites(self) -> Iterable[Rewrite]:
        return [advice("view_later")]
