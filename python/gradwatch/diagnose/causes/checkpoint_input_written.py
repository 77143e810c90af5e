"""A reentrant checkpoint's function writes to its argument, which is a leaf the second time."""

from gradwatch.diagnose.causes.refusal import RefusedWrite
from gradwatch.diagnose.places import Places
from gradwatch.format import types as fmt
from gradwatch.trace.model import IncidentKind
from gradwatch.wording import say


class _Places(Places):
    def to_json(self) -> list[fmt.Place]:
        """The line that made the tensor need not have made it a leaf."""
        made, *others = super().to_json()
        return [{**made, "text": say("recomputed.then_given")}, *others]


class CheckpointInputWritten(RefusedWrite):
    name = "checkpoint_input_written"
    places = _Places
    remedies = ("no_grad_in_forward",)

    def applies(self) -> bool:
        write = self.story.write
        is_leaf = self.story.kind in (IncidentKind.LEAF, IncidentKind.LEAF_VIEW)
        return is_leaf and bool(write and write.target and write.target.is_checkpoint_input)

    def headline_key(self) -> str:
        return "recomputed.input_written"
