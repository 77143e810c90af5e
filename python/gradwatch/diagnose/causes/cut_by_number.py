"""The values left PyTorch as Python numbers, by `.item()`, `float()` or `.tolist()`."""

from gradwatch.diagnose.causes.cut import Cut
from gradwatch.diagnose.cuts.crossings import Crossing
from gradwatch.diagnose.source import refusals, syntax
from gradwatch.diagnose.source.numbers import Numbers
from gradwatch.diagnose.source.patch import Patch, known, only, require
from gradwatch.trace.cuts import GapKind


class CutByNumber(Cut):
    name = "cut_by_number"
    kinds = (GapKind.NUMBER,)

    def applies(self) -> bool:
        """`torch.FloatTensor(losses)` takes each item for a number too, but gives a tensor."""
        if not super().applies():
            return False
        found = self.story.syntax.of(self.call)
        return not (found and syntax.called_name(found[1]).endswith("Tensor"))

    def undone_too(self) -> list[Crossing]:
        """Each term of a sum is taken out by itself."""
        return [
            *self.incident.beside,
            *(one for one in self.incident.rivals if one.head.kind is GapKind.NUMBER),
        ]

    def mend_all(self, cuts: list[Cut]) -> Patch:
        story, crossings = self.story, [known(cut.incident.crossing) for cut in cuts]
        require(all(syntax.is_direct(cut.call) for cut in cuts))
        require(all(source.shape == () for one in crossings for source in one.sources))
        exits = [known(story.syntax.of(cut.call)) for cut in cuts]
        nodes = (*story.graph, *(node for one in crossings for node in one.above))
        tensors = {found[1] for node in nodes if (found := story.syntax.of(node.call))}
        tree = only({tree for tree, _ in exits})
        numbers = Numbers(tree, [node for _, node in exits], tensors)
        # A total that goes on into the next step would take its graph along.
        turns = self.loops(story.backward_call)
        require(not any(refusals.is_read_first(numbers.variables, loop) for loop in turns))
        for statement in map(tree.statement, known(numbers.ends or None)):
            self.require_graph_is_welcome(tree, statement)
            require(not refusals.has_gradient_read(tree, statement))
        return numbers.patch
