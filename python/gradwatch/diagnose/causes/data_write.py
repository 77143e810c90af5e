"""A write through `.data`, which has a version counter of its own."""

from collections.abc import Iterable

from gradwatch.diagnose.causes.uncounted import Uncounted
from gradwatch.diagnose.fixes import out_of_place, recorded_write
from gradwatch.diagnose.fixes.fix import Rewrite, advice
from gradwatch.diagnose.source.patch import known
from gradwatch.wording import say


class DataWrite(Uncounted):
    name = "data_write"
    remedies = ("detach_silent",)

    def rewrites(self) -> Iterable[Rewrite]:
        if recorded_write.belongs_in_the_gradient(self.story):
            return [
                out_of_place.copy_supposed_copy,
                recorded_write.without_data,
                advice("recorded_write"),
            ]
        return super().rewrites()

    def remarks(self) -> list[str]:
        story, save = self.story, known(self.story.save)
        is_activation = save.is_result or (
            save.requires_grad and not story.is_weight and bool(save.memory.origin)
        )
        return [say("explain.unrecorded_write", **story.words)] if is_activation else []

    def applies(self) -> bool:
        write = self.story.write
        return (
            self.is_unchecked
            and not self.story.is_counted
            and bool(write and write.after > write.before)
        )
