"""Printing the values of tiny tensors, with enough digits to show that they changed."""

from typing import Any

from torch.utils._pytree import tree_leaves

FEWEST_DIGITS = 4
_ALL_DIGITS = 17
_LARGEST_IN_FULL = 1e7


def digits_to_tell_apart(first: Any, second: Any) -> int:
    pairs = list(zip(tree_leaves(first), tree_leaves(second), strict=False))
    changed = [(one, other) for one, other in pairs if repr(one) != repr(other)]
    for digits in range(FEWEST_DIGITS, _ALL_DIGITS):
        if all(printed(one, digits) != printed(other, digits) for one, other in changed):
            return digits
    return _ALL_DIGITS


def printed(values: Any, digits: int = FEWEST_DIGITS) -> str:
    if isinstance(values, list):
        return "[" + ", ".join(printed(value, digits) for value in values) + "]"
    if isinstance(values, float) and abs(values) < _LARGEST_IN_FULL:
        digits = max(digits, len(f"{abs(values):.0f}"))
    return f"{values:.{digits}g}" if isinstance(values, float | complex) else str(values)
