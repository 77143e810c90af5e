"""Finding the call of the forward pass that a recomputed call repeats."""

from collections.abc import Hashable, Iterable
from functools import cached_property
from itertools import chain

from gradwatch.record.recomputed.first_run import FirstRun
from gradwatch.record.recomputed.trail import Invocation
from gradwatch.record.torch import checkpointing
from gradwatch.trace.differences import Difference, Differs
from gradwatch.trace.frames import is_plumbing
from gradwatch.trace.model import Call

Match = tuple[Invocation | None, bool]
"""The call that is repeated, and whether the repeat departs from the forward pass."""


def place(call: Call) -> Hashable:
    """Its op and the expression that made it, however the function was reached."""
    return call.op, _expression(call)


def _expression(call: Call) -> Hashable:
    for code, offset in call.frames:
        if checkpointing.is_own_code(code):
            break
        if not is_plumbing(code.co_filename):
            return id(code), offset
    return None


def _role(call: Call) -> Hashable:
    """The nearest expression outside PyTorch, with the module that it was run for."""
    frames, scope = call.frames, call.scope
    while True:
        for code, offset in frames:
            if not is_plumbing(code.co_filename):
                return call.op, id(code), offset, scope and scope.module
        if scope is None:
            return None
        frames, scope = scope.frames, scope.parent


class InOrder:
    """For a checkpoint, which makes the same calls again, but for those that a cache spares it."""

    def __init__(self, first: FirstRun) -> None:
        self._invocations = first.invocations
        self._position = 0
        """How many were repeated before the first that was not."""
        self._left: dict[Hashable, list[Invocation]] | None = None
        self._extra: list[Invocation] = []

    def match(self, again: Invocation) -> Match:
        if self._left is None:
            if self._position < len(self._invocations):
                expected = self._invocations[self._position]
                if again.is_like(expected):
                    self._position += 1
                    return expected, False
            self._left = {}
            for one in self._invocations[self._position :]:
                self._left.setdefault(place(one.call), []).append(one)
        if not (left := self._left.get(place(again.call))):
            self._extra.append(again)
            return None, True
        best = next(filter(again.is_like, left), None)
        best = best or next((one for one in left if one.reads == again.reads), left[0])
        left.remove(best)
        return best, not again.is_like(best)

    def unpaired_maker(self, address: int, before: float, address_again: int) -> Difference | None:
        """A call of only one run, which made or wrote that run's tensor."""
        for one in reversed(self._extra):
            if address_again in one.call.results:
                return Difference(Differs.EXTRA, None, one.call)
        left = self._unrepeated()
        made = (one.call for one in left if address in one.call.results and one.call.time < before)
        latest = max(made, key=lambda call: call.time, default=None)
        return Difference(Differs.MISSING, latest, None) if latest else None

    def may_stand_in(self, again: Invocation) -> bool:
        """For a call of the same op that was made elsewhere, and has not been repeated."""
        name = again.op.name.strip("_")
        return any(one.op.name.strip("_") == name for one in self._unrepeated())

    def last_from_expression_of(self, again: Invocation) -> Invocation | None:
        """Whatever its op: `sum` begins with another kind of addition than it goes on with."""
        here = _expression(again.call)
        alike = (one for one in reversed(self._invocations) if _expression(one.call) == here)
        return next(alike, None) if here else None

    def _unrepeated(self) -> Iterable[Invocation]:
        return chain(*self._left.values()) if self._left else self._invocations[self._position :]

    def namesakes(self, again: Invocation) -> list[Invocation]:
        """The calls that this one could be taken for."""
        here, name = place(again.call), again.op.name
        return [one for one in self._invocations if one.op.name == name and place(one.call) == here]


class AnyOrder:
    """For a custom backward, which runs parts of the forward pass any number of times."""

    def __init__(self, first: FirstRun) -> None:
        self._first = first
        self._repeated: set[Invocation] = set()

    @cached_property
    def _by_role(self) -> dict[Hashable, list[Invocation]]:
        found: dict[Hashable, list[Invocation]] = {}
        for one in self._first.invocations:
            found.setdefault(_role(one.call), []).append(one)
        return found

    def match(self, again: Invocation) -> Match:
        """Only a call that reads a new tensor needs one. Another module may be meant to differ."""
        earlier = [self._first.read.get(read) for read in again.reads if read]
        if all(earlier):
            self._repeated.update(one for one in earlier if one and one.op.name == again.op.name)
            return None, False
        alike = self._by_role.get(_role(again.call), [])
        found = next((one for one in alike if one not in self._repeated), None)
        return found, found is not None and not again.is_like(found)

    def namesakes(self, again: Invocation) -> list[Invocation]:
        """Its inputs are rebuilt, so only chance can be told from rounding."""
        if not checkpointing.may_be_random(again.op.name):
            return []
        here = place(again.call), again.call.scope and again.call.scope.module
        calls = ((one, one.call) for one in self._first.invocations)
        return [one for one, at in calls if (place(at), at.scope and at.scope.module) == here]
