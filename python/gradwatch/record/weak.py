"""Weak collections whose callbacks run no Python code.

Python swallows a KeyboardInterrupt that lands in a callback or in `__del__`, so the standard
library's weak collections would now and then lose a Ctrl-C.
"""

from collections.abc import Callable
from functools import partial
from itertools import islice
from operator import call
from typing import Any, Generic, TypeVar
from weakref import ref

Item = TypeVar("Item")


def forgetting(table: dict[Any, Any], key: object) -> Any:
    """The callback for a weak reference that stands in the table under this key."""
    return partial(table.pop, key)


class WeakBag(dict[ref[Item], None], Generic[Item]):
    """A weak set, in the order of adding. Items can die at any moment, so it hands out lists."""

    __slots__ = ()

    def add(self, item: Item) -> None:
        self[ref(item, self.pop)] = None

    def discard(self, item: Item) -> None:
        self.pop(ref(item), None)

    def has(self, item: Item) -> bool:
        return ref(item) in self

    def members(self) -> list[Item]:
        return list(filter(None, map(call, list(self))))

    def newest(self, count: int) -> list[Item]:
        """It does not list them all, so it must start again if one dies meanwhile."""
        while True:
            try:
                latest = list(islice(reversed(self), count))
            except RuntimeError as error:
                if isinstance(error, RecursionError):
                    raise
                continue
            return list(filter(None, map(call, reversed(latest))))

    def newest_while(self, holds: Callable[[Item], object]) -> list[Item]:
        """The newest for which it holds, without going through all the older ones."""
        count = 1
        while len(newest := self.newest(count)) == count and holds(newest[0]):
            count *= 2
        return [*filter(holds, newest)]
