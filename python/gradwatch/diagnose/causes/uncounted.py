"""What the causes share in which PyTorch's version check did not see the write."""

from collections.abc import Iterable

from gradwatch.diagnose.causes.overwrite import Overwrite
from gradwatch.diagnose.fixes import strategies
from gradwatch.diagnose.fixes.fix import Rewrite
from gradwatch.trace.model import IncidentKind


class Uncounted(Overwrite):
    @property
    def is_unchecked(self) -> bool:
        story = self.story
        return bool(story.save and story.write) and (
            story.kind is IncidentKind.SILENT or not story.is_counted
        )

    def rewrites(self) -> Iterable[Rewrite]:
        return strategies.for_an_uncounted_write(self.story)
