"""An in-place op on one result of `chunk`, `split` or `unbind`."""

from collections.abc import Iterable

from gradwatch.diagnose.causes.refusal import RefusedWrite
from gradwatch.diagnose.fixes import out_of_place
from gradwatch.diagnose.fixes.fix import Rewrite, advice
from gradwatch.trace.model import IncidentKind


class MultiOutputView(RefusedWrite):
    name = "multi_output_view"
    remedies = ("data", "no_grad")

    def applies(self) -> bool:
        return self.story.kind is IncidentKind.MULTI_VIEW

    def rewrites_of_own_write(self) -> Iterable[Rewrite]:
        copying = [] if self.is_whole_read_later() else [out_of_place.to_new_tensor]
        return [*copying, advice("write_to_base")]
