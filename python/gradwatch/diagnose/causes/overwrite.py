"""What the causes share in which a write reached a saved tensor."""

from collections.abc import Iterable

from gradwatch.diagnose.causes.cause import Cause
from gradwatch.diagnose.evidence import needs
from gradwatch.diagnose.fixes import strategies
from gradwatch.diagnose.fixes.fix import Rewrite
from gradwatch.diagnose.source.syntax import is_direct
from gradwatch.trace.model import IncidentKind, Verdict
from gradwatch.trace.recording import Recording
from gradwatch.wording import listing, say


class Overwrite(Cause):
    def headline_key(self) -> str:
        if self.story.kind in (IncidentKind.SILENT, IncidentKind.LATENT):
            return str(self.story.kind.value)
        return "unchanged" if self.story.values_unchanged else self.error_headline_key()

    def error_headline_key(self) -> str:
        return "version"

    def rewrites(self) -> Iterable[Rewrite]:
        return strategies.for_an_overwrite(strategies.COPY_BY_HAND)

    def explanation(self) -> list[str]:
        text = [*self.why_it_was_saved(), *self.what_happened()]
        return text if len(text) > 2 else text + self.detail()

    def why_it_was_saved(self) -> list[str]:
        node, save = self.story.node, self.story.save
        return (
            [say(f"needs.{needs.reason(node, save)}", **self.story.words)] if node and save else []
        )

    def what_happened(self) -> list[str]:
        return super().explanation()

    def detail(self) -> list[str]:
        story, writes = self.story, self.story.incident.writes
        if story.values_unchanged:
            return [say("explain.unchanged")]
        if story.write and story.write.op.startswith("embedding"):
            return [say("explain.max_norm")]
        if story.is_write_above_save:
            return [say("explain.write_above_save")]
        if len(writes) > 1 and writes[-1].after == story.incident.found_version != writes[0].after:
            key = "explain.both" if len(writes) == 2 else "explain.several"
            return [say(key, count=len(writes), before=writes[0].before, after=writes[-1].after)]
        return []

    def warnings(self) -> list[tuple[str, str]]:
        # Where no value changed, hiding the write would do no harm.
        keys = (key for key in self.remedies if not (key == "data" and self.story.values_unchanged))
        return list(map(self.warning, keys))

    def innocent(self, recording: Recording) -> list[str]:
        """The same op in the same function, on a tensor that nothing had saved."""
        story = self.story
        site, write = story.site_of_write(story.write), story.write
        if not (site and write):
            return []
        harmless: dict[object, str] = {}
        met = [one for one in recording.operations.values() if one.verdict is not Verdict.UNSAVED]
        doubtful = {write.memory, *(one.writes[-1].memory for one in met)}
        doubtful_sites = {story.sites.of(one.call) for one in met}
        for operation in recording.operations.values():
            last, there = operation.writes[-1], story.sites.of(operation.call)
            if (
                there
                and there not in doubtful_sites
                and story.syntax.is_beside(there, site)
                and there.line != site.line
                and last.op == write.op
                and is_direct(last.call)
            ):
                harmless[last.memory] = story.namer.tensor(last.memory, write=last).prose
        if not harmless:
            return []
        # `.data =` gives one name several memories.
        stale = (one.save for one in recording.incidents.values() if one.save)
        blamed = {
            story.tensor.prose,
            *(story.namer.tensor(save.memory, save).prose for save in stale),
        }
        found = [name for memory, name in harmless.items() if memory not in doubtful]
        found = [name for name in dict.fromkeys(found) if name not in blamed]
        return [say("innocent.other_writes", tensors=listing(found))] if found else []
