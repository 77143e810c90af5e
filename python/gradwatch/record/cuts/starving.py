"""The weights that have no gradient at any of their optimizer's steps."""

from collections.abc import Callable, Hashable
from functools import cache, partial
from itertools import chain, compress, count, filterfalse, takewhile
from operator import attrgetter, itemgetter
from weakref import ref

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradwatch.record import watches
from gradwatch.record.calls import storages
from gradwatch.record.calls.storages import Storage
from gradwatch.record.cuts import following, no_gradient, passes
from gradwatch.record.torch import modes, tensors
from gradwatch.trace import graphs
from gradwatch.trace.cuts import Starved, key_of
from gradwatch.trace.frames import all_frames, is_users_file
from gradwatch.trace.model import Call, Write
from gradwatch.trace.recording import Recording

PASSES_TO_FOLLOW = 8
"""Enough for the turn of a generator whose critic takes five steps to its one."""
MOST_OPTIMIZERS = 32
_requires_grad, _params = attrgetter("requires_grad"), itemgetter("params")

_Change = tuple[Storage, int, Write | None]

_settled: dict[ref[Optimizer], list[int]] = {}
"""For each optimizer, the identities of its weights once they all had had a gradient."""


class _Tally:
    """One optimizer in one watch. Weights are known by their identity."""

    def __init__(self, recording: Recording, step: Call, optimizer: int, cleared: set[int]) -> None:
        self._watched_since = recording.started
        self.starved = Starved(step, step.time, optimizer)
        self._cleared = cleared
        self._suspects: dict[int, tuple[Hashable, _Change]] = {}
        self._trainable: list[bool] = []
        self._in_doubt: list[int] = []
        """Places among the weights. Frozen ones are left out until one of them is unfrozen."""

    def look(self, weights: list[Tensor], step: Call) -> bool:
        """Returns whether any weight is still in doubt, or may be once it is unfrozen."""
        starved = self.starved
        starved.step, starved.steps = step, starved.steps + 1
        if (trainable := list(map(_requires_grad, weights))) != self._trainable:
            self._trainable, self._in_doubt = trainable, list(compress(count(), trainable))
            starved.trainable = len(self._in_doubt)
        if self._in_doubt:
            self._look_at_doubtful(weights)
        return bool(self._in_doubt) or not all(trainable)

    def _look_at_doubtful(self, weights: list[Tensor]) -> None:
        starved = self.starved
        shared = cache(partial(_writers_of_trained, weights))
        if new := [
            weights[at] for at in self._in_doubt if self._is_new_suspect(weights[at], shared)
        ]:
            copies = _copies(new, [*filterfalse(no_gradient.has_none, weights)])
            for weight, is_copy in zip(new, copies, strict=True):
                self._suspect(weight, is_copy)
            following.begin_for_suspects(PASSES_TO_FOLLOW)
            if len(new) == sum(self._trainable):
                no_gradient.await_drops(len(weights))
        self._in_doubt = [
            at for at in self._in_doubt if tensors.identity(weights[at]) not in self._cleared
        ]
        for weight in (weights[at] for at in self._in_doubt):
            if call := no_gradient.cleared_by(weight):
                starved.cleared_by[self._suspects[tensors.identity(weight)][0]] = call
        has_news = passes.followed and passes.followed[-1] not in starved.passes
        if has_news and starved.weights and len(starved.passes) < 2 * passes.MOST_PASSES:
            own = (one for one in passes.followed if one.run.call.time > self._watched_since)
            starved.passes += [one for one in own if one not in starved.passes][::-1]

    def _is_new_suspect(self, weight: Tensor, shared: Callable[[], set[Hashable]]) -> bool:
        known = self._suspects.get(identity := tensors.identity(weight))
        # A weight that the program itself updates, as an average or a target, needs no gradient.
        is_updated = known and weight.grad is None and known[1] != _last_change(weight)
        if known and is_updated and _is_written_only_by(shared(), weight, known[1]):
            self._suspects[identity], is_updated = (known[0], _last_change(weight)), False
        if is_updated or not no_gradient.has_none(weight):
            self._cleared.add(identity)
            self.starved.weights.discard(known and known[0])
            return False
        return known is None and identity not in self._cleared

    def _suspect(self, weight: Tensor, is_copy: bool) -> None:
        key = storages.memory_of(weight), tensors.identity(weight)
        self._suspects[key[1]] = key, _last_change(weight)
        self.starved.weights.add(key)
        self.starved.shapes[key] = tensors.shape(weight)
        if is_copy:
            self.starved.copies.add(key)


_tallies: dict[Recording, dict[ref[Optimizer], _Tally]] = {}


def begin_watch() -> None:
    _settled.clear()
    following.begin_watch()


def end_watch(recording: Recording) -> None:
    _tallies.pop(recording, None)


def is_settled(optimizer: Optimizer) -> bool:
    proven = _settled.get(ref(optimizer))
    return proven is not None and len(proven) == sum(map(len, map(_params, optimizer.param_groups)))


def at_step(optimizer: Optimizer, step: Call) -> None:
    weights = list(chain.from_iterable(map(_params, optimizer.param_groups)))
    proven = _settled.get(ref(optimizer), ())
    is_in_doubt = False
    for recording in watches.audience():
        tallies = _tallies.setdefault(recording, {})
        tally = tallies.pop(ref(optimizer), None) or _Tally(
            recording, step, id(optimizer), {*proven}
        )
        if tally.look(weights, step) and _make_room(tallies):
            tallies[ref(optimizer)], is_in_doubt = tally, True
        recording.starved = [one.starved for one in tallies.values() if one.starved.weights]
    if not is_in_doubt:
        _settled[ref(optimizer, _settled.pop)] = [*map(tensors.identity, weights)]


def _make_room(tallies: dict[ref[Optimizer], _Tally]) -> bool:
    """In a sweep, at the cost of an optimizer that is gone and had no weight behind a cut."""
    if len(tallies) < MOST_OPTIMIZERS:
        return True
    for optimizer, starved in ((key, one.starved) for key, one in tallies.items() if key() is None):
        used = graphs.reachable(root for one in starved.passes for root in one.roots)
        if starved.weights.isdisjoint(map(key_of, used)):
            del tallies[optimizer]
            return True
    return False


def _last_change(weight: Tensor) -> _Change:
    storage = storages.of(weight)
    return storage, tensors.version(weight), storage.last_write


def _route(write: Write) -> Hashable:
    """One helper may copy a model at one line, and update its follower at another."""
    frames = all_frames(write.call.frames, write.call.scope)
    return (*((id(code), at) for code, at in frames if is_users_file(code.co_filename)),)


def _writers_of_trained(weights: list[Tensor]) -> set[Hashable]:
    """Such as the lines that clamp all of a model's weights, or load them."""
    trained = storages.of_all([*filterfalse(no_gradient.has_none, weights)])
    return {_route(write) for one in trained for write in one.writes or ()}


def _is_written_only_by(writers: set[Hashable], weight: Tensor, since: _Change) -> bool:
    storage, _, last = since
    new = takewhile(lambda write: write is not last, reversed(storage.writes or ()))
    keys = set(map(_route, new))
    return storage is storages.of(weight) and bool(keys) and keys <= writers


def _copies(weights: list[Tensor], trained: list[Tensor]) -> list[bool]:
    """Which start as a copy of a weight that learns, as those of a target network do.

    Constant tensors are alike by chance, so they count as copies only if some other weight is one.
    """
    by_form: dict[object, list[Tensor]] = {}
    for one in filter(tensors.is_plain, trained):
        by_form.setdefault(_form(one), []).append(one)
    with modes.unobserved(), torch.no_grad():
        has_twin = [
            tensors.is_plain(one)
            and any(torch.equal(one, other) for other in by_form.get(_form(one), ()))
            for one in weights
        ]
        twins = (one for one, found in zip(weights, has_twin, strict=True) if found)
        is_telling = any(bool((one != one.flatten()[:1]).any()) for one in twins)
    return has_twin if is_telling else [False] * len(weights)


def _form(weight: Tensor) -> object:
    return weight.shape, weight.dtype, weight.device
