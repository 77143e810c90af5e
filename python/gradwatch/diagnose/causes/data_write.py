"""A write through `.data`, which has a version counter of its own."""

from collections.abc import Iterable

from gradwatch.diagnose.causes.uncounted import Uncounted
from gradwatch.diagnose.fixes import recorded_write
from gradwatch.diagnose.fixes.fix import Rewrite, advice
from gradwatch.wording import say


class DataWrite(Uncounted):
    name = "data_write"
    remedies = ("detach_silent",)

    def rewrites(self) -> Iterable[Rewrite]:
        if recorded_write.belongs_in_the_gradient(self.story):
            return [recorded_write.without_data, advice("recorded_write")]
        return super().rewrites()

    def remarks(self) -> list[str]:
        story = self.story
        is_result = story.save and story.save.is_result
        return [say("explain.unrecorded_write", **story.words)] if is_result else []

    def applies(self) -> bool:
        write = self.story.write
        return (
            self.is_unchecked
            and not self.story.is_counted
            and bool(write and write.after > write.before)
        )
