"""An in-place op on one result of `chunk`, `split` or `unbind`."""

from collections.abc import Iterable

from gradwatch.diagnose.causes.refusal import RefusedWrite
from gradwatch.diagnose.fixes import out_of_place
from gradwatch.diagnose.fixes.fix import Rewrite, advice
from gradwatch.trace.model import IncidentKind


class MultiOutputView(RefusedWrite):
    name = "multi_output_view"
    remedies = ("data", "no_grad")
    advice_for_readers = "write_to_base"

    def applies(self) -> bool:
        return self.story.kind is IncidentKind.MULTI_VIEW

    def rewrites_of_own_write(self) -> Iterable[Rewrite]:
        return [out_of_place.to_new_tensor, advice("write_to_base")]
