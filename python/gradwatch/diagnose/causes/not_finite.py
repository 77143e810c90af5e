"""What the causes share that `--nan` finds."""

from collections.abc import Iterable
from typing import Any

from gradwatch.diagnose.causes.one_line import OneLine, Spot
from gradwatch.diagnose.fixes.fix import Rewrite
from gradwatch.diagnose.picture.picture import Picture
from gradwatch.diagnose.source import names
from gradwatch.diagnose.source.arguments import arguments_on
from gradwatch.diagnose.source.patch import as_kind
from gradwatch.trace.model import Node
from gradwatch.trace.nans import Family, Hazard, NanIncident, Operand, Source
from gradwatch.wording import code, say, sentence, shorten


class NotFinite(OneLine):
    @property
    def stage(self) -> str:
        """Of training, in which the values were made."""
        raise NotImplementedError

    @property
    def incident(self) -> NanIncident:
        return as_kind(self.story.incident, NanIncident)

    @property
    def source(self) -> Source:
        return self.incident.source

    def leaves(self) -> list[Node]:
        return self.incident.leaves

    def own_words(self) -> dict[str, str]:
        source, call = self.source, self.source.call
        ends = say("nan.nan" if self.incident.ends_as_nan else "nan.infinite")
        words = {
            "call": code(self.story.namer.expression(call) or "?"),
            "made": say("nan.nans" if source.is_nan else "nan.infinities"),
            "ends": ends,
            "input": self._name(source.operand) if source.operand else say("words.its_input"),
        }
        return words | ({"op": code(names.op_name(call.op))} if call else {})

    def _name(self, operand: Operand) -> str:
        story, call = self.story, self.source.call
        address, memory = operand.address, operand.memory
        if operand.is_result:
            if not (call and (self.source.family, operand.hazard) == (Family.ROOT, Hazard.ZERO)):
                return say("nan.its_result")
            if names.op_name(call.op).strip("_") in ("sqrt", "pow"):
                address, memory = call.arguments[0], None  # a root is 0 just where its input is
        owned = story.namer.owned(memory) if memory else None
        found = story.syntax.of(call)
        given = arguments_on(story.syntax, call, address) if call else []
        text = owned or (shorten(found[0].text(given[0])) if found and given else None)
        if text or call is None:
            return code(text) if text else say("words.its_input")
        # A node also saves results, and what its op computed along the way.
        key = "nan.input_of" if address in call.arguments else "nan.value_in"
        return say(key, op=code(names.op_name(call.op)))

    def _fact(self) -> list[str]:
        operand = self.source.operand
        if operand is None:
            return []
        if operand.is_number:
            return [sentence(f"nan.number.{operand.hazard.name.lower()}", op=self.words["op"])]
        numbers = {"count": operand.count, "size": operand.size}
        ends = {"low": f"{operand.low:z.4g}", "high": f"{operand.high:z.4g}"}
        key = f"nan.holds.{operand.hazard.name.lower()}"
        return [sentence(key, **numbers, **ends, input=self.words["input"])]

    def explanation(self) -> list[str]:
        is_told = self.source.family is not Family.OTHER and self._remedy != "upstream"
        why = [say(f"nan.why.{self.source.family}")] if is_told else []
        turned = self.incident.ends_as_nan and not self.source.is_nan
        return [*self._fact(), *why, *self.course(), *[say("nan.turned")] * turned]

    def course(self) -> list[str]:
        """How the values went on from there."""
        return super().explanation()

    def spots(self) -> list[Spot]:
        end = "nan.place.reached" if self.leaves() else "nan.place.loss"
        start = "given" if self.source.was_given else self.stage
        return [
            Spot(2, f"nan.place.{start}", self.source.call),
            Spot(3, end, self.story.backward_call),
        ]

    def own_fields(self, picture: Picture) -> dict[Any, Any]:
        fields = super().own_fields(picture)
        if self._is_outside_the_graph:  # so it gets a box of its own, which points at that node
            (write,) = fields["writes"]
            fields["node"]["id"], write["node"] = write["node"], None
            fields["captions"]["node"] = say("nan.caption_reached")
        return {**fields, "summary": say("nan.in_pass", number=self.incident.pass_number)}

    @property
    def _is_outside_the_graph(self) -> bool:
        """The finding's node is then only the first to take its values in."""
        node = self.story.node
        return self.source.in_forward and node is not None and node.call is not self.source.call

    @property
    def _remedy(self) -> str:
        hazard = self.source.operand.hazard if self.source.operand else None
        return "upstream" if hazard is Hazard.NAN else self.source.family.value

    def rewrites(self) -> Iterable[Rewrite]:
        """Every remedy changes the function a little, so the choice is the user's."""
        return [self.advice(f"nan_{self._remedy}")]
