"""The write lies inside compiled code, of which too little was seen to offer an edit."""

from collections.abc import Iterable

from gradwatch.diagnose.causes.overwrite import Overwrite
from gradwatch.diagnose.fixes.fix import Rewrite, advice
from gradwatch.trace.model import COMPILED_OP, KnownBy
from gradwatch.wording import say


class CompiledRegion(Overwrite):
    name = "compiled_region"

    def applies(self) -> bool:
        story, compiled = self.story, self.story.incident.compiled
        if compiled and story.is_related:
            return story.save is None
        if compiled:
            return not compiled.is_private
        is_inside = story.write is not None and story.write.known_by is KnownBy.INSIDE
        return is_inside and story.write_op == COMPILED_OP

    def headline_key(self) -> str:
        if self.story.is_write_seen:
            return super().headline_key()
        return "compiled.refused" if self.story.is_related else "compiled.version"

    def what_happened(self) -> list[str]:
        if self.story.is_write_seen:
            return [say("compiled.shared", **self.words)]
        return super().what_happened()

    def detail(self) -> list[str]:
        return []

    def rewrites(self) -> Iterable[Rewrite]:
        return [advice("run_eagerly")]
