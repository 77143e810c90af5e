"""A custom backward ran code again, and a tensor that this reads had changed."""

from collections.abc import Iterable

from gradwatch.diagnose.causes.uncounted import Uncounted
from gradwatch.diagnose.fixes import postponing, strategies
from gradwatch.diagnose.fixes.fix import Rewrite, advice
from gradwatch.trace.model import IncidentKind


class BackwardRunsAgain(Uncounted):
    name = "backward_runs_again"

    def applies(self) -> bool:
        return self.is_unchecked and self.story.is_read_by_function

    def headline_key(self) -> str:
        is_silent = self.story.kind is IncidentKind.SILENT
        return "recomputed.changed" if is_silent else super().headline_key()

    def why_it_was_saved(self) -> list[str]:
        return []

    def rewrites(self) -> Iterable[Rewrite]:
        if self.story.is_by_step:
            return strategies.for_changed_weights(self.story)
        return [postponing.write_after_backward, advice("state_on_ctx")]
