"""A storage that was shrunk, as for offloading, came back with other values."""

from collections.abc import Iterable

from gradwatch.diagnose.causes.uncounted import Uncounted
from gradwatch.diagnose.fixes.fix import Rewrite, advice


class StorageRefilled(Uncounted):
    name = "storage_refilled"

    def applies(self) -> bool:
        save = self.story.save
        return self.is_unchecked and bool(save and save.was_emptied)

    def rewrites(self) -> Iterable[Rewrite]:
        return [advice(self.name)]
