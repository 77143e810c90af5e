"""Finding what repeats in a sequence, and which turn of a loop it is."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import cached_property

FEWEST_REPEATS = 3
LONGEST_PERIOD = 200


def repetition(signatures: list[Hashable], start: int) -> tuple[int, int]:
    """The period and count of the repetition from `start` that covers the most, or 1 and 1."""
    ahead = range(1, min(LONGEST_PERIOD, (len(signatures) - start) // FEWEST_REPEATS) + 1)
    periods = [period for period in ahead if signatures[start + period] == signatures[start]]
    best = (1, 1)
    for period in periods[:6]:
        turn, count = signatures[start : start + period], 1
        while signatures[start + count * period : start + (count + 1) * period] == turn:
            count += 1
        if count >= FEWEST_REPEATS and period * count > best[0] * best[1]:
            best = (period, count)
    return best


class Loops:
    """A fault cuts its loop in two. The later part must go on counting, from the top of a turn."""

    def __init__(
        self, origins: Callable[[], list[Hashable]], stands_above: Callable[[int, int], bool]
    ) -> None:
        """`origins` gives the code that made each item. It is slow, and seldom needed."""
        self._origins, self._stands_above = origins, stands_above

    @cached_property
    def _twins(self) -> list[list[int]]:
        """For each item, the positions of all with its origin."""
        positions: dict[Hashable, list[int]] = defaultdict(list)
        origins = self._origins()
        for position, origin in enumerate(origins):
            positions[origin].append(position)
        return [positions[origin] for origin in origins]

    def _is_loop(self, start: int, period: int) -> bool:
        return period > 1 and self._twins[start] is self._twins[start + period]

    def is_mid_turn(self, start: int, period: int) -> bool:
        """The first turn may lack the top of the others, where nothing needed a gradient yet."""
        if not self._is_loop(start, period):
            return False
        if self._stands_above(start + period - 1, start):
            return True
        first = self._twins[start][0]
        sooner = (at for at in range(start, start + period) if self._twins[at][0] < first)
        return not all(self._stands_above(start, at) for at in sooner)

    def turn_number(self, start: int, period: int) -> int | None:
        """Counted from 1. None for single items, and for blocks that may hold several turns."""
        block = self._twins[start : start + period]
        if not self._is_loop(start, period) or any(twins is block[0] for twins in block[1:]):
            return None
        # What ran first is the likeliest to have run in every turn.
        oldest = min(block, key=lambda twins: twins[0])
        return bisect_left(oldest, start) // sum(twins is oldest for twins in block) + 1
