"""Weak collections whose callbacks run no Python code.

Python swallows a KeyboardInterrupt that lands in a callback or in `__del__`, so the standard
library's weak collections would now and then lose a Ctrl-C.
"""

from functools import partial
from itertools import islice
from operator import call
from typing import Any, Generic, TypeVar
from weakref import ref

Item = TypeVar("Item")


def forgetting(table: dict[Any, Any], key: object) -> Any:
    """The callback for a weak reference that stands in the table under this key."""
    return partial(table.pop, key)


class WeakBag(dict[int, ref[Item]], Generic[Item]):
    """A weak set, in the order of adding. Items can die at any moment, so it hands out lists."""

    __slots__ = ()

    def add(self, item: Item) -> None:
        if id(item) not in self:
            self[id(item)] = ref(item, partial(self.pop, id(item)))

    def discard(self, item: Item) -> None:
        self.pop(id(item), None)

    def has(self, item: Item) -> bool:
        return id(item) in self

    def members(self) -> list[Item]:
        return list(filter(None, map(call, self.copy().values())))

    def newest(self, count: int) -> list[Item]:
        return list(filter(None, map(call, list(islice(reversed(self.values()), count))[::-1])))
