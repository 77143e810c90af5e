"""Chores: what a loop does between its graphs, as loading a batch or a custom optimizer's step.

They can be most of a loop's calls. While no graph is alive they can spoil nothing, so the mode
stays off for one that has been seen to build none.
"""

from gradwatch.record import watches
from gradwatch.record.calls import threads
from gradwatch.record.cuts import following
from gradwatch.record.nans import forward
from gradwatch.record.saves import graph
from gradwatch.record.torch import nodes
from gradwatch.record.weak import WeakBag

_routine: WeakBag[object] = WeakBag()


def begin_watch() -> None:
    _routine.clear()


def can_skip(doer: object, is_guarded: bool) -> bool:
    """A guarded step is one of PyTorch's own, which `--nan` checks as a whole."""
    is_followed = following.is_on or (forward.is_on and not is_guarded)
    is_wanted = is_followed or watches.options.deep or threads.has_company_at_work()
    return _routine.has(doer) and not is_wanted


class Chore:
    """One run of it."""

    def __init__(self, doer: object, is_guarded: bool = False) -> None:
        """`is_guarded` says that the saves which it can reach are known, and looked after."""
        self._doer, self._first_node = doer, nodes.next_sequence_number()
        self.is_skipped = can_skip(doer, is_guarded) and (is_guarded or not graph.is_any_alive())

    def end(self, error: BaseException | None, is_as_expected: bool = True) -> None:
        made_nodes = nodes.next_sequence_number() != self._first_node
        if is_as_expected and not (made_nodes or error):
            _routine.add(self._doer)
        else:
            _routine.discard(self._doer)
        if self.is_skipped:
            watches.note_calls_unseen()
            if made_nodes or isinstance(error, RuntimeError):
                watches.note_blind_spot("chore")
