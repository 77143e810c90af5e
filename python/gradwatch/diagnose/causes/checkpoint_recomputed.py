"""A checkpointed function reads a tensor again that has changed since the forward pass."""

from collections.abc import Iterable

from gradwatch.diagnose.causes.uncounted import Uncounted
from gradwatch.diagnose.fixes import postponing, strategies
from gradwatch.diagnose.fixes.fix import Rewrite, advice
from gradwatch.diagnose.fixes.ranking import when
from gradwatch.diagnose.source import syntax
from gradwatch.trace.model import IncidentKind, KeptAs


class CheckpointRecomputed(Uncounted):
    name = "checkpoint_recomputed"

    def applies(self) -> bool:
        return self.is_unchecked and self.story.kept_as is KeptAs.REREAD

    def headline_key(self) -> str:
        return "checkpoint" if self.story.kind is IncidentKind.SILENT else super().headline_key()

    def _is_own_update(self) -> bool:
        """The checkpointed code itself wrote it, as a spectral norm or a running average does."""
        story, write, reader = self.story, self.story.write, self.story.saving_call
        if not (write and reader):
            return False
        is_the_reader_again = write.call.in_backward and write.call.frames[:1] == reader.frames[:1]
        is_within = syntax.passes_through(write.call, "checkpoint.py")
        return (
            is_within
            or is_the_reader_again
            or story.sites.of(reader) in story.sites.user_stack(write.call)
        )

    def rewrites(self) -> Iterable[Rewrite]:
        if self.story.is_by_step:
            return strategies.for_changed_weights(self.story)
        if self._is_own_update():
            return [advice("update_outside_checkpoint"), advice("checkpoint_argument")]
        # It is no use to move a write up if it stands above the save already.
        move = when(lambda story: not story.is_write_above_save, advice("write_first"))
        return [postponing.write_after_backward, move, advice("checkpoint_argument")]
