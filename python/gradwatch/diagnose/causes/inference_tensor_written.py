"""A tensor that was made under `inference_mode` is written after the block has ended."""

from collections.abc import Iterable

from gradwatch.diagnose.causes.inference_tensor import InferenceTensor
from gradwatch.diagnose.fixes.fix import Rewrite, advice
from gradwatch.trace.model import IncidentKind


class InferenceTensorWritten(InferenceTensor):
    name = "inference_tensor_written"
    caption = "unwritable.caption_inference"
    refusal = "unwritable.place.inference"

    def applies(self) -> bool:
        return self.story.kind is IncidentKind.INFERENCE_WRITE

    def headline_key(self) -> str:
        return "unwritable.inference"

    def rewrites(self) -> Iterable[Rewrite]:
        """A copy at the write would take the write with it."""
        return [self._use_no_grad, advice("inference_by_hand")]
