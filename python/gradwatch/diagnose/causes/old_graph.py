"""What the causes share in which a backward goes through a graph from before an update."""

import ast
from collections.abc import Iterable

from gradwatch.diagnose.causes.cause import Cause
from gradwatch.diagnose.causes.overwrite import Overwrite
from gradwatch.diagnose.evidence.schedule import Act, Event
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.fixes import strategies
from gradwatch.diagnose.fixes.fix import Rewrite
from gradwatch.trace.model import IncidentKind
from gradwatch.trace.recording import Recording
from gradwatch.wording import aside, code, say


class OldGraph(Overwrite):
    def rewrites(self) -> Iterable[Rewrite]:
        return strategies.for_changed_weights(self.story)

    def remarks(self) -> list[str]:
        return mixed_losses(self.story)

    def innocent(self, recording: Recording) -> list[str]:
        story, cleared = self.story, []
        if not (story.save and story.save.memory.parameter):
            return []
        scope = story.saving_call.scope if story.saving_call else None
        if scope and scope.module.builtin and story.kind is IncidentKind.VERSION:
            layer = aside(code(story.namer.module(scope.module)), scope.module.class_name)
            cleared.append(say("innocent.layer", layer=layer))
        acts = self._acts_since_save()
        keys = {Act.CLEAR: "innocent.zero_grad", Act.FREEZE: "innocent.freezing"}
        return cleared + [say(key) for act, key in keys.items() if act in acts]

    def _acts_since_save(self) -> set[Act]:
        story = self.story
        for activation in story.activations:
            if saving := activation.statement_of(story.saving_call):
                turning = activation.statement_of(story.turning_call) or saving
                indexes = [statement.index for statement in (saving, turning, activation.running)]
                statements = activation.statements[min(indexes) : max(indexes) + 1]
                return {event.act for statement in statements for event in statement.events}
        return set()

    def warnings(self) -> list[tuple[str, str]]:
        story, training = self.story, self.story.training
        applies = {
            "downgrade": story.is_by_step,
            "reorder_steps": story.is_by_step and len(training.optimizers) > 1,
            "detach_loss": bool(story.carrier_names or story.passes_since_save)
            and not training.needed.isdisjoint(training.broken),
            "retain_graph_carried": any(run.retain_graph for run in story.passes_since_save),
            "data": not story.values_unchanged,
        }
        found = [self.warning(key) for key in self.remedies if applies.get(key, True)]
        return [*dropped_detach(self), *found]


def mixed_losses(story: Story) -> list[str]:
    def told(event: Event) -> str:
        return code(story.namer.brief(event.tree, event.node))

    leaks = story.training.leaks
    return [say("explain.leak", backward=told(loss), step=told(step)) for loss, step in leaks]


def dropped_detach(cause: Cause) -> list[tuple[str, str]]:
    """A statement that detaches the carrier, and does nothing with the result."""
    story = cause.story
    trees = dict.fromkeys(activation.tree for activation in story.activations)
    statements = {t.text(node) for t in trees for node in t.parents if isinstance(node, ast.Expr)}
    dropped = (text for name in story.carrier_names if (text := f"{name}.detach()") in statements)
    return [cause.warning("dropped_detach", statement=code(text)) for text in dropped][:1]
