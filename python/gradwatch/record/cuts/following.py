"""When values are followed closely: through every call, with a copy of the graph at each cut.

That is for a watch's first passes, after a line cuts the graph for the first time, and after an
optimizer is first seen with a weight that has no gradient. At other times only the calls that
make no node are looked at, since only those can cut the graph, and none of those under `no_grad`.
"""

from collections.abc import Hashable

from gradwatch.trace.frames import instruction_key
from gradwatch.trace.model import Call

FIRST_PASSES = 2
MOST_CALLS = 20_000
"""It also ends after so many calls, since there may never be a backward."""

is_close = False
has_gaps = False
"""Since the watch began, close following has met a cut."""
_passes_left = _calls_left = 0
_cutting_sites: set[Hashable] = set()


def begin_watch() -> None:
    global has_gaps
    has_gaps = False
    _cutting_sites.clear()
    begin(FIRST_PASSES)


def begin(passes: int) -> None:
    global is_close, _passes_left, _calls_left
    _passes_left = max(passes, _passes_left if is_close else 0)
    is_close, _calls_left = True, MOST_CALLS


def at_cut(call: Call) -> None:
    global has_gaps
    if (site := instruction_key(call)) not in _cutting_sites:
        _cutting_sites.add(site)
        begin(1)
    has_gaps |= is_close


def count_call() -> None:
    global is_close, _calls_left
    _calls_left -= 1
    is_close = _calls_left > 0


def count_pass() -> None:
    global is_close, _passes_left
    _passes_left -= 1
    is_close = is_close and _passes_left > 0
