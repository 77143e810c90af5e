"""The ways in which a weight comes to a step with no gradient, though backward reached it.

Values are looked at only where they are expected to be zeros, as a GPU must be waited for.
"""

from types import FrameType

from torch import Tensor

from gradwatch.record import watches
from gradwatch.record.calls import log, stacks, storages
from gradwatch.record.torch import modes, tensors
from gradwatch.trace.cuts import FollowedPass, given_only_zeros
from gradwatch.trace.model import GRADIENT_OP, Call

_ZEROING = ("zero_", "_foreach_zero_")

_behind_flat_nodes: set[int] = set()
_dropped_by: dict[int, Call] = {}
"""Both know weights by their identity."""
drops_awaited = 0
"""So many are noted even if following has ended."""


def reset() -> None:
    global drops_awaited
    drops_awaited = 0
    _behind_flat_nodes.clear()
    _dropped_by.clear()


def note_pass(followed: FollowedPass) -> None:
    _behind_flat_nodes.update(one.identity for one in given_only_zeros(followed.roots) if one.leaf)


def await_drops(count: int) -> None:
    """After a step with no gradients, as the next clearing may be any number of passes away."""
    global drops_awaited
    drops_awaited += count


def note_dropped(weight: Tensor, caller: FrameType | None) -> None:
    """Its `.grad` is about to be set to None."""
    global drops_awaited
    drops_awaited = max(drops_awaited - 1, 0)
    follows_a_pass = log.here.log.last_pass_at > watches.unbroken_since
    with modes.no_function_modes():
        if follows_a_pass and weight.is_leaf and weight.grad is not None:
            _dropped_by[tensors.identity(weight)] = stacks.capture(GRADIENT_OP, caller)


def cleared_by(weight: Tensor) -> Call | None:
    """The call that dropped its gradient or zeroed it, if no backward has added to it since."""
    if (grad := weight.grad) is None:
        return _dropped_by.get(tensors.identity(weight))
    storage = storages.known.get(tensors.address(grad))
    last = storage.last_write if storage else None
    is_current = last and not last.own_counter and last.after == tensors.version(grad)
    return last.call if last and is_current and last.op in _ZEROING else None


def has_none(weight: Tensor) -> bool:
    if (grad := weight.grad) is None:
        return True
    may_be_zeros = cleared_by(weight) or tensors.identity(weight) in _behind_flat_nodes
    if not (may_be_zeros and tensors.is_plain(grad)):
        return False
    with modes.unobserved():
        return not grad.any()
