"""When values are followed through every call, with a copy of the graph at each cut.

That is for the first two turns of a loop, after a line cuts the graph for the first time, and after
an optimizer is first seen with a weight that has no gradient. A steady loop is not followed.
"""

from collections.abc import Hashable

from torch import Tensor

from gradwatch.trace.frames import instruction_key
from gradwatch.trace.model import Call

# There may never be a backward, so following also ends once it has spent its budget.
BUDGET = 100_000
COST_OF_CALL, COST_OF_CALL_WITHOUT_NODE, COST_OF_GRAD = 1, 5, 3000

is_on = False
has_gaps = False
"""Since watching began, following has met a cut or a flat node."""
_passes_left = _budget_left = 0
_cutting_sites: set[Hashable] = set()
_backward_sites: set[Hashable] = set()


def reset() -> None:
    global is_on, has_gaps
    is_on = has_gaps = False


def begin_watch() -> None:
    _cutting_sites.clear()
    _backward_sites.clear()
    begin(1)


def begin(passes: int, budget: int = BUDGET) -> None:
    global is_on, _passes_left, _budget_left
    _passes_left = max(passes, _passes_left if is_on else 0)
    _budget_left = max(budget, _budget_left if is_on else 0)
    is_on = True


def begin_for_suspects(passes: int) -> None:
    """There is a backward by now, though an attack or a rollout before it may be long."""
    begin(passes, BUDGET if _budget_left > 0 else 10 * BUDGET)


def note_gap() -> None:
    global has_gaps
    has_gaps = True


def begin_at_new_cut(call: Call, operands: list[Tensor]) -> None:
    """For a call that made no node, of an op that can cut the graph."""
    for operand in operands:
        if operand.requires_grad:
            if (site := instruction_key(call)) not in _cutting_sites and not call.in_backward:
                _cutting_sites.add(site)
                begin(1)
            return


def spend(cost: int) -> None:
    global is_on, _budget_left
    _budget_left -= cost
    is_on &= _budget_left > 0


def count_pass(backward: Call) -> None:
    """A pass from a new line is followed by another from each line, as a turn may have several."""
    global is_on, _passes_left
    _passes_left -= 1
    if (site := instruction_key(backward)) not in _backward_sites:
        _backward_sites.add(site)
        _passes_left = max(_passes_left, len(_backward_sites))
    is_on &= _passes_left > 0
