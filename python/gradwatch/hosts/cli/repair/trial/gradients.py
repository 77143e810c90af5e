"""Noting each gradient at the moment that it is used."""

import contextlib
import weakref
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from gradwatch.hosts.cli.repair.runs import Gradient, Key, Track, Use
from gradwatch.hosts.cli.repair.trial.sketches import sketches
from gradwatch.record.silent.sketches import sketch
from gradwatch.record.torch import nodes
from gradwatch.wording import say

Leaves = dict[Tensor, int]
"""Each with the sequence number of the newest node that takes it as an input."""


@dataclass
class _Waiting:
    """The gradient of a tensor that no optimizer owns, which the program has yet to use."""

    tensor: weakref.ref[Tensor]
    name: str
    shape: tuple[int, ...]
    values: bytes
    gradient: Gradient
    use: int


class GradientLog:
    def __init__(self) -> None:
        self.tracks: dict[Key, Track] = {}
        self.working = True
        """There has been no alarm."""
        self.rounding = 0.0
        self.optimizers: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._numbers = count()
        self._layers = WeakIdKeyDictionary()
        self._reached = WeakIdKeyDictionary()
        self._places = WeakIdKeyDictionary()
        self._first_values: Counter[bytes] = Counter()
        self._waiting: dict[object, _Waiting] = {}
        self._left: dict[Key, Track] = {}
        """Only those since the last update: what a step leaves behind in other tensors is waste."""
        self._ends_in_step = False

    def number(self, optimizer: Optimizer) -> int:
        if optimizer not in self.optimizers:
            self.optimizers[optimizer] = next(self._numbers)
        return self.optimizers[optimizer]

    def name_weight(self, module: torch.nn.Module, name: str, weight: Tensor | None) -> None:
        if weight is not None:
            self._layers[weight] = f"{type(module).__name__}.{name}"

    def note_precision(self, dtype: torch.dtype) -> None:
        if dtype.is_floating_point:
            self.rounding = max(self.rounding, torch.finfo(dtype).eps)

    def step(self, optimizer: Optimizer) -> None:
        self._note_optimizer(optimizer, Use.STEPPED)
        self._waiting.clear()
        self._left.clear()
        self._ends_in_step = True

    def before_pass(self) -> bool:
        """Note the gradients that were used up since the last pass. True after an update."""
        updated = []
        for place, waiting in list(self._waiting.items()):
            tensor = waiting.tensor()
            if tensor is not None and sketch(tensor).tobytes() != waiting.values:
                updated.append(place)
            elif tensor is None or sketch(_grad(tensor)).tobytes() != _bytes(waiting.gradient):
                self._use_up(place, Use.LEFT)
        for place in updated:
            self._use_up(place, Use.BY_HAND)
        if updated:
            self._waiting.clear()
            self._left.clear()
        return bool(updated)

    def after_pass(self, leaves: Leaves, returned: Sequence[Tensor | None] | None) -> None:
        """`returned` is None for a pass that adds to `.grad`."""
        for leaf, use in leaves.items():
            self._reached[leaf] = max(use, self._reached.get(leaf, 0))
        owned = {id(weight) for optimizer in self.optimizers for weight in _weights(optimizer)}
        loose = [leaf for leaf in leaves if id(leaf) not in owned]
        if returned is not None:
            with contextlib.suppress(RuntimeError):  # under `vmap`, values cannot be read
                self._note_returned(list(returned))
            return
        places = list(map(self._place, loose))
        self._ends_in_step = False
        gradients = sketches(list(map(_grad, loose)))
        for leaf, place, gradient in zip(loose, places, gradients, strict=True):
            values, shape = sketch(leaf).tobytes(), tuple(leaf.shape)
            name, use = self._name(leaf), self._reached[leaf]
            self._waiting[place] = _Waiting(weakref.ref(leaf), name, shape, values, gradient, use)

    def close(self, *, finished: bool) -> None:
        """What a stopped program has in `.grad` depends on where it was stopped."""
        self.working = False
        for place in list(self._waiting):
            self._use_up(place, Use.LEFT, comparable=finished)
        self.tracks.update(self._left)
        if finished and not self._ends_in_step:
            for optimizer in list(self.optimizers):
                self._note_optimizer(optimizer, Use.UNSTEPPED)

    def unreached(self) -> list[str]:
        owned = [weight for optimizer in self.optimizers for weight in _weights(optimizer)]
        trainable = (weight for weight in owned or list(self._layers) if weight.requires_grad)
        return [self._name(weight) for weight in trainable if weight not in self._reached]

    def _note_optimizer(self, optimizer: Optimizer, use: Use) -> None:
        number, weights = self.number(optimizer), _weights(optimizer)
        for place, gradient in enumerate(sketches(list(map(_grad, weights)))):
            weight = weights[place]
            key = Key(use, number, place, tuple(weight.shape))
            if key not in self.tracks:
                self.note_precision(weight.dtype)
                name, kind = self._name(weight), type(optimizer).__name__
                self.tracks[key] = Track(
                    say("repair.owned", weight=name, kind=kind, number=number + 1)
                )
            self.tracks[key].add(gradient, self._reached.get(weight, -1), worked=self.working)

    def _note_returned(self, returned: list[Tensor | None]) -> None:
        for place, gradient in enumerate(sketches(returned)):
            key = Key(Use.RETURNED, None, place, ())
            track = self.tracks.setdefault(key, Track(say("repair.returned", number=place + 1)))
            track.add(gradient, worked=False)

    def _use_up(self, place: object, use: Use, *, comparable: bool = True) -> None:
        waiting = self._waiting.pop(place)
        tracks = self._left if use is Use.LEFT else self.tracks
        track = tracks.setdefault(Key(use, None, place, waiting.shape), Track(waiting.name))
        track.add(waiting.gradient, waiting.use, worked=self.working, comparable=comparable)

    def _place(self, leaf: Tensor) -> object:
        """Runs are seeded alike, so its first values name a tensor wherever the edits put it."""
        if leaf not in self._places:
            self.note_precision(leaf.dtype)
            values = sketch(leaf).tobytes() + repr(leaf.shape).encode()
            self._first_values[values] += 1
            self._places[leaf] = values, self._first_values[values]
        return self._places[leaf]

    def _name(self, tensor: Tensor) -> str:
        layer = self._layers.get(tensor)
        key = "repair.weight" if layer else "repair.tensor"
        return say(key, layer=layer, shape=list(tensor.shape))


def leaves_behind(roots: Sequence[Any]) -> Leaves:
    """What a pass from these tensors or gradient edges can reach."""
    leaves = {root: 0 for root in roots if isinstance(root, Tensor) and root.is_leaf}
    starts = (root.grad_fn if isinstance(root, Tensor) else root.node for root in roots)
    pending: list[Any] = list(filter(None, starts))
    seen = set(pending)
    while pending:
        node = pending.pop()
        for source in filter(None, (edge[0] for edge in node.next_functions)):
            if type(source).__name__ == "AccumulateGrad":
                leaf = source.variable
                leaves[leaf] = max(leaves.get(leaf, 0), nodes.sequence_number(node))
            elif source not in seen:
                seen.add(source)
                pending.append(source)
    return leaves


def _weights(optimizer: Optimizer) -> list[Tensor]:
    groups = getattr(optimizer, "param_groups", ())  # its constructor may have raised
    return [weight for group in groups for weight in group["params"]]


def _grad(tensor: Tensor) -> Tensor | None:
    return tensor.grad if tensor.is_leaf or tensor.retains_grad else None


def _bytes(gradient: Gradient) -> bytes:
    return gradient.sketch.tobytes()
