"""The write was not observed."""

from collections.abc import Iterable

from gradwatch.diagnose.causes.overwrite import Overwrite
from gradwatch.diagnose.fixes import copies
from gradwatch.diagnose.fixes.fix import Rewrite, advice
from gradwatch.trace.model import IncidentKind, KnownBy


class Unknown(Overwrite):
    name = "unknown"

    def applies(self) -> bool:
        return not (self.story.save and self.story.is_write_seen)

    def headline_key(self) -> str:
        return super().headline_key() if self.story.kind is IncidentKind.LATENT else "unknown"

    def detail(self) -> list[str]:
        return []

    def rewrites(self) -> Iterable[Rewrite]:
        write = self.story.write
        if write is None or write.known_by is KnownBy.UNWATCHED:
            return [advice("watch_more"), copies.copy_at_the_save]
        return [copies.copy_at_the_save, advice("write_first")]
