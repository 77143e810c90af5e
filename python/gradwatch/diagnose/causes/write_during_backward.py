"""A hook or a custom backward wrote to a tensor that a node further down still needed."""

from collections.abc import Iterable

from gradwatch.diagnose.causes.overwrite import Overwrite
from gradwatch.diagnose.fixes import copies
from gradwatch.diagnose.fixes.fix import Rewrite, advice


class WriteDuringBackward(Overwrite):
    name = "write_during_backward"
    remedies = ("data", "no_grad", "retain_graph")

    def applies(self) -> bool:
        write, saving = self.story.write, self.story.saving_call
        return bool(write and write.call.in_backward and not (saving and saving.in_backward))

    def rewrites(self) -> Iterable[Rewrite]:
        saving = self.story.saving_call
        if self.story.is_update_by_backward:
            return [advice("read_a_copy_by_hand")]
        if saving and saving.op.endswith(".apply"):
            return [advice("copy_by_hand")]  # its own backward may be the writer
        return [copies.copy_at_the_save, advice("write_after_backward_by_hand")]
