"""An in-place op on a result that a node had saved."""

from gradwatch.diagnose.causes.overwrite import Overwrite


class ActivationOverwritten(Overwrite):
    name = "activation_overwritten"
    remedies = ("data", "no_grad", "retain_graph")

    def applies(self) -> bool:
        return True

    def what_happened(self) -> list[str]:
        return [] if self.story.values_unchanged else super().what_happened()
