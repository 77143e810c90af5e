"""A write through `.data`, which has a version counter of its own."""

from gradwatch.diagnose.causes.uncounted import Uncounted


class DataWrite(Uncounted):
    name = "data_write"
    remedies = ("detach_silent",)

    def applies(self) -> bool:
        write = self.story.write
        return (
            self.is_unchecked
            and not self.story.is_counted
            and bool(write and write.after > write.before)
        )
