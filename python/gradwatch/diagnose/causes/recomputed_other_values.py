"""A call that backward ran again gave other values for the same inputs."""

from collections.abc import Iterable

from gradwatch.diagnose.causes.recomputed import Recomputed
from gradwatch.diagnose.fixes.fix import Rewrite, advice
from gradwatch.trace.differences import Differs
from gradwatch.wording import say


class RecomputedOtherValues(Recomputed):
    name = "recomputed_other_values"

    def applies(self) -> bool:
        found = self.story.incident.difference
        return found is not None and found.kind is Differs.VALUES

    def explanation(self) -> list[str]:
        early = [say("recomputed.cut_short", **self.words)] if self.difference.is_cut_short else []
        return super().explanation() + early

    def rewrites(self) -> Iterable[Rewrite]:
        if self.difference.is_cut_short:
            return [advice("no_early_stop"), advice("draw_outside")]
        replay = "preserve_random_state" if self.difference.is_checkpoint else "replay_random_state"
        return [advice(replay), advice("draw_outside")]
