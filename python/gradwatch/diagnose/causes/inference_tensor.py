"""A tensor that was made under `inference_mode` is used in a forward pass that saves it."""

import ast
from collections.abc import Iterable
from functools import cached_property

from gradwatch.diagnose.causes.one_line import Spot
from gradwatch.diagnose.causes.unfit_tensor import UnfitTensor
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.fixes.fix import Fix, Rewrite, advice, offer
from gradwatch.diagnose.source import edits, switches
from gradwatch.diagnose.source.arguments import arguments_on
from gradwatch.diagnose.source.patch import Patch, as_kind, known, require
from gradwatch.trace.model import Call, IncidentKind


class InferenceTensor(UnfitTensor):
    name = "inference_tensor"
    caption = "cut.caption_inference"
    refusal = "cut.place.inference_used"

    def applies(self) -> bool:
        return self.story.kind is IncidentKind.INFERENCE

    @property
    def _maker(self) -> Call | None:
        return self.story.save.memory.origin if self.story.save else None

    @cached_property
    def _switches(self) -> list[switches.Switch]:
        return switches.to_inference_mode(self.story.syntax, self._maker)

    def headline_key(self) -> str:
        return "cut.inference"

    def spots(self) -> list[Spot]:
        switch = next(iter(self._switches), None)
        return [
            Spot(1, "cut.place.inference_on", switch and self._maker, switch and switch.site),
            Spot(2, "cut.place.inference_made", self._maker),
            Spot(3, self.refusal, self.story.incident.refused),
        ]

    def rewrites(self) -> Iterable[Rewrite]:
        return [self._use_no_grad, self._copy_at_use, advice("inference_by_hand")]

    def _use_no_grad(self, story: Story) -> Fix:
        require(self._switches)
        patch = Patch()
        for _, tree, _, expression in self._switches:
            call = as_kind(expression, ast.Call)
            require(not (call.args or call.keywords))
            module = tree.text(as_kind(call.func, ast.Attribute).value)
            patch.replace(tree, call.func, f"{module}.no_grad")
        return offer(story, "inference_to_no_grad", patch, keeps_result=True)

    def _copy_at_use(self, story: Story) -> Fix:
        refused = known(story.incident.refused)
        tree, _ = known(story.syntax.of(refused))
        arguments = arguments_on(story.syntax, refused, known(story.save).memory.address)
        require(arguments)
        patch = edits.call_method(Patch(), tree, arguments, "clone")
        return self.offer("inference_copy", patch, keeps_result=True)
