"""Which statements rest on which, in a run of statements that share one namespace."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from functools import cache
from typing import TypeVar

from gradwatch.diagnose.rerun.effects import Kind, TopStatement

T = TypeVar("T", bound=Hashable)


def closure(start: Iterable[T], neighbours: Callable[[T], Iterable[T]]) -> set[T]:
    pending = list(start)
    found = set(pending)
    while pending:
        new = set(neighbours(pending.pop())) - found
        found |= new
        pending += new
    return found


def providers_first(items: Iterable[T], providers: Callable[[T], Iterable[T]]) -> list[T]:
    """The items in their order, with each one's providers moved ahead of it. Cycles are cut."""
    seen: set[T] = set()
    ordered: list[T] = []

    def place(item: T) -> None:
        if item not in seen:
            seen.add(item)
            for provider in providers(item):
                place(provider)
            ordered.append(item)

    for item in items:
        place(item)
    return ordered


class Dataflow:
    def __init__(self, statements: list[TopStatement]) -> None:
        self._positions = {statement: index for index, statement in enumerate(statements)}
        self._binders: dict[str, list[TopStatement]] = defaultdict(list)
        for statement in statements:
            for name in statement.binds:
                self._binders[name].append(statement)
        self.runs = cache(self._runs)
        self.uses = cache(self._uses)

    def is_before(self, first: TopStatement, second: TopStatement) -> bool:
        return self._positions[first] < self._positions[second]

    def binders(self, name: str) -> list[TopStatement]:
        return self._binders.get(name, [])

    def resolve(self, names: Iterable[str], at: TopStatement) -> set[TopStatement]:
        """The statements whose bindings of these names `at` sees."""
        found = set()
        for binders in map(self.binders, names):
            if index := bisect_left(binders, self._positions[at], key=self._positions.__getitem__):
                found.add(binders[index - 1])
        return found

    def _runs(self, at: TopStatement) -> set[TopStatement]:
        """The bindings that go into what it makes, through the functions that it may call."""
        read = self.resolve(at.effects.reads, at)
        return closure(read, lambda one: self.resolve(one.when_called.reads, at))

    def _uses(self, at: TopStatement) -> set[TopStatement]:
        """All the bindings that it may look up, also in the methods of its objects."""

        def looked_up(one: TopStatement) -> set[TopStatement]:
            makers = self.resolve(one.effects.reads, one)
            classes = {maker for maker in makers if maker.kind is Kind.DEFINITION}
            return self.resolve(one.when_used.reads, at) | classes

        return closure(self.resolve(at.effects.reads, at), looked_up)

    def spoils(self, at: TopStatement) -> set[TopStatement]:
        names = at.effects.spoils.union(*(one.when_called.spoils for one in self.runs(at)))
        return {one for one in self.resolve(names, at) if one.kind in (Kind.OTHER, Kind.CONSTANT)}

    def changes(
        self, at: TopStatement, is_users_module: Callable[[str], bool]
    ) -> set[TopStatement]:
        """The objects that it may change, with those that they hold, as an optimizer does."""
        names = at.effects.changes.union(*(one.when_called.changes for one in self.runs(at)))
        for function, given in at.effects.passes.items():
            called = closure(
                self.resolve([function], at), lambda one: self.resolve(one.when_called.reads, at)
            )
            is_method = function not in at.effects.calls and self._objects([function], at)
            if is_method or any(
                one.when_called.changes_locals or is_users_module(one.module) for one in called
            ):
                names |= given
        # A setting on a class or a module is lost when that is defined again.
        is_definition = at.kind is Kind.DEFINITION
        owners = self.resolve(at.effects.changes if is_definition else at.effects.spoils, at)
        defined = {o for o in owners if o.kind is Kind.DEFINITION or is_users_module(o.module)}
        return closure(self._objects(names, at), self.held_by) | defined

    def applies_an_object(self, at: TopStatement) -> bool:
        """Whether it calls something such as a model, as opposed to a function or a class."""
        return bool(self._objects(at.effects.calls, at))

    def held_by(self, holder: TopStatement) -> set[TopStatement]:
        return self._objects(holder.effects.reads - holder.effects.calls, holder)

    def _objects(self, names: Iterable[str], at: TopStatement) -> set[TopStatement]:
        return {one for one in self.resolve(names, at) if one.kind is Kind.OTHER}
