"""Saved-tensor hooks turned PyTorch's version check off."""

from collections.abc import Iterable

from gradwatch.diagnose.causes.uncounted import Uncounted
from gradwatch.diagnose.fixes import strategies
from gradwatch.diagnose.fixes.fix import Rewrite
from gradwatch.trace.model import KeptAs


class HooksSkipCheck(Uncounted):
    name = "hooks_skip_check"

    def applies(self) -> bool:
        return self.is_unchecked and self.story.is_counted and self.story.kept_as is KeptAs.HOOKED

    def rewrites(self) -> Iterable[Rewrite]:
        return strategies.for_an_uncounted_write(self.story, can_copy=False)
