"""What every cause tells. Its sentences are in the catalogue, under its name."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any, ClassVar

from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.fixes.fix import Rewrite
from gradwatch.diagnose.picture.picture import Picture
from gradwatch.diagnose.places import Places
from gradwatch.trace.recording import Recording
from gradwatch.wording import entry, fill, say


class Cause:
    name: ClassVar[str]
    """Its value in the report, and its heading in docs/causes.md."""
    remedies: ClassVar[tuple[str, ...]] = ()
    """The keys of the popular remedies that fail here."""
    places: ClassVar[type[Places]] = Places

    def __init__(self, story: Story) -> None:
        self.story = story

    @cached_property
    def words(self) -> dict[str, str]:
        """The values for its headline and explanation."""
        return self.story.words

    def applies(self) -> bool:
        """It is asked only if no cause before it in `CAUSES` applied."""
        raise NotImplementedError

    def own_fields(self, picture: Picture) -> dict[Any, Any]:
        """Those of its finding that differ from a story of saving, overwriting and needing."""
        return {}

    def headline_key(self) -> str:
        raise NotImplementedError

    def rewrites(self) -> Iterable[Rewrite]:
        """Best first. The last must always apply."""
        raise NotImplementedError

    def explanation(self) -> list[str]:
        return [fill(text, self.words) for text in entry(f"cause.{self.name}.text")]

    def remarks(self) -> list[str]:
        """Other trouble nearby, which a fix will leave as it is."""
        return []

    def innocent(self, recording: Recording) -> list[str]:
        return []

    def warnings(self) -> list[tuple[str, str]]:
        """Each false remedy, with why it fails."""
        return [self.warning(key) for key in self.remedies]

    def warning(self, key: str, **words: str) -> tuple[str, str]:
        return say(f"warning.{key}.remedy", **words), say(f"warning.{key}.why", **words)
