"""Giving a call's new nodes the saves that their visible slots do not show."""

from typing import Any

from torch import Tensor

from gradwatch.record import internals
from gradwatch.record.graph import Graph
from gradwatch.record.hooked import Packed, Packer
from gradwatch.record.internals import RealNode
from gradwatch.record.ops import tensors_in
from gradwatch.trace.model import Keeping, Node

Made = list[tuple[Node, RealNode]]


def attach_packed(graph: Graph, made: Made, packer: Packer) -> None:
    by_priority = {node.priority: (node, real) for node, real in made}
    for priority, save in packer.saves:
        graph.attach(*by_priority.get(priority, made[-1]), [save])
    packer.saves = []
    for _, real in made if internals.PEEKS_AT_SAVED else ():
        for slot, held in internals.saved_objects(real):
            if isinstance(held, Packed) and held.save:
                held.save.slot = slot


def attach_hidden(graph: Graph, made: Made, candidates: list[Tensor]) -> None:
    """Record what a custom Function keeps on `ctx`, and what an opaque node may have saved."""
    for node, real in made:
        if isinstance(real, internals.CustomNode):
            held = [
                (name, t) for name, value in vars(real).items() for t in _tensors_kept(name, value)
            ]
            keeping = Keeping.STASHED
        elif internals.hides_saves(real) and not node.hooked:
            held, keeping = [("tensor", tensor) for tensor in candidates], Keeping.GUESSED
        else:
            continue
        saves = [graph.ledger.save(slot, tensor, node.call, keeping) for slot, tensor in held]
        if saves:
            graph.attach(node, real, saves)


def _tensors_kept(name: str, value: Any) -> list[Tensor]:
    if name.startswith("_") and not isinstance(value, Tensor):  # PyTorch's own bookkeeping
        return []
    return tensors_in(value.values() if type(value) is dict else [value])


def possibly_saved(op: str, args: tuple[Any, ...], tensors: list[Tensor]) -> list[Tensor]:
    """The arguments that an op may save. In place, its first argument is also its result."""
    if op == "__setitem__":
        return tensors_in(args[1:2])
    slots = frozenset() if op == "copy_" else internals.slots_of_op(op)
    if slots is None or "result" in slots:
        return tensors
    return tensors[1:] if slots else []
