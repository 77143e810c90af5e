"""The saves that a node's slots do not show, which are known only while its call returns."""

from typing import Any

from torch import Tensor

from gradwatch.record.calls.entries import Entry
from gradwatch.record.saves import graph, live, variables
from gradwatch.record.torch import nodes, tensors
from gradwatch.record.torch.nodes import RealNode
from gradwatch.trace.model import Call, KeptAs, Node


def record(entry: Entry, roots: list[RealNode], guesses: list[Tensor]) -> dict[RealNode, Node]:
    """Record what a custom Function keeps on `ctx`, and what an opaque node may have saved."""
    made: dict[RealNode, Node] = {}
    for real in dict.fromkeys(roots):
        if isinstance(real, nodes.CustomNode):
            on_ctx = vars(real).items()
            held = [one for name, value in on_ctx for one in _kept(name, value, entry.call)]
            kept_as = KeptAs.STASHED
            if not held and _saves_only_what_is_logged(real, entry):
                continue
        elif guesses and nodes.hides_saves(real) and not entry.hooked:
            held = [("tensor", one) for one in guesses if not tensors.is_sole_holder(one)]
            kept_as = KeptAs.GUESSED
        else:
            continue
        made |= graph.record_call(entry, [real], saves_only=False)
        if held and real in made:
            saves = [live.begin(slot, tensor, entry.call, kept_as) for slot, tensor in held]
            graph.attach(real, made[real], saves)
    return made


def _saves_only_what_is_logged(real: RealNode, entry: Entry) -> bool:
    """A custom Function may also save a tensor that is neither given to it nor returned."""
    if entry.hooked or not entry.used:
        return False
    saved = tensors.tensor_addresses([tensor for _, tensor in nodes.saved_tensors(real)])
    return {*entry.used, *entry.call.results}.issuperset(saved)


def _kept(name: str, value: Any, call: Call) -> list[tuple[str, Tensor]]:
    """The tensors in one attribute of `ctx`, each with its slot."""
    if name.startswith("_") and not isinstance(value, Tensor):  # PyTorch's own bookkeeping
        return []
    if isinstance(value, Tensor | list | tuple | dict):
        found = tensors.among(value.values() if type(value) is dict else [value])
        return [(name, one) for one in found]
    # An object may be meant to change, so only the call's own tensors count in it.
    return [
        (f"{name}.{field}", one)
        for field, one in variables.own_attributes(value).items()
        if issubclass(type(one), Tensor)
        and tensors.address(one) in (*call.arguments, *call.results)
    ]
