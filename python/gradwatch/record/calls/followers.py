"""Who asks to be shown every call. In a steady loop nobody does, and that takes one test."""

from enum import Enum, auto


class Follower(Enum):
    CUTS = auto()
    NANS = auto()


asking: set[Follower] = set()


def ask(follower: Follower, is_asking: bool) -> None:
    if is_asking:
        asking.add(follower)
    else:
        asking.discard(follower)
