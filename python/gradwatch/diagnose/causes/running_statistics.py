"""A training-mode call moved the statistics that an eval-mode norm layer had saved."""

from collections.abc import Iterable

from gradwatch.diagnose.causes.uncounted import Uncounted
from gradwatch.diagnose.fixes import postponing
from gradwatch.diagnose.fixes.fix import Rewrite, advice


class RunningStatistics(Uncounted):
    name = "running_statistics"

    def applies(self) -> bool:
        return (
            self.is_unchecked
            and not self.story.is_counted
            and self.story.write_op.endswith("_norm")
        )

    def rewrites(self) -> Iterable[Rewrite]:
        return [postponing.write_after_backward, advice("write_first")]
