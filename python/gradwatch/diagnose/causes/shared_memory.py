"""Code outside PyTorch, such as NumPy, wrote to the memory."""

import ast
from collections.abc import Iterable

from gradwatch.diagnose.causes.uncounted import Uncounted
from gradwatch.diagnose.evidence.arrays import exporting_call
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.fixes import strategies
from gradwatch.diagnose.fixes.fix import Fix, Rewrite, offer
from gradwatch.diagnose.source import edits
from gradwatch.diagnose.source.patch import Patch, as_kind, known


class SharedMemory(Uncounted):
    name = "shared_memory"
    remedies = ("detach",)

    def applies(self) -> bool:
        story = self.story
        return self.is_unchecked and not story.is_counted and not story.is_write_seen

    def rewrites(self) -> Iterable[Rewrite]:
        return [_copy_array, *strategies.for_an_overwrite(strategies.MOVE_THE_WRITE_BY_HAND)]


def _copy_array(story: Story) -> Fix:
    tree, array = known(story.syntax.of(exporting_call(story)))
    return offer(
        story, "copy_array", edits.call_method(Patch(), tree, [as_kind(array, ast.expr)], "copy")
    )
