"""Finding the writes that no call showed: by NumPy, an extension, or code that ran unwatched."""

from collections.abc import Callable

from gradwatch.record import contents, internals
from gradwatch.record.ledger import Ledger
from gradwatch.trace.model import (
    ACCUMULATE_OP,
    UNKNOWN_OP,
    Call,
    Hit,
    Memory,
    Node,
    Save,
    Sight,
    Verdict,
    Write,
)

HEAD_START = 20_000
"""The counters that a recording may poll before it has to earn more."""
COUNTERS_PER_CALL = 12
POLLED_PER_NODE = 4
POLLED_PER_PASS = 200
BYTES_PER_CALL = 1 << 15
BYTES_PER_DIGEST = 1 << 14
"""The fixed cost of one fingerprint, in bytes that could be hashed in that time."""


class Poller:
    """Each call earns a little polling, so windows are one call wide in a small program, and the
    cost stays linear in a large one."""

    def __init__(self, ledger: Ledger, accumulator: Callable[[Memory], Call | None]) -> None:
        self.ledger = ledger
        self._accumulator = accumulator
        """Finds the running backward that adds gradients into a memory."""
        self._counters_checked: Call | None = None
        self._values_checked: Call | None = None
        self._head_start = HEAD_START
        self._counter_credit = 0
        self._byte_credit = 0
        self._bytes_due = 0

    def reset(self) -> None:
        self._head_start = HEAD_START

    def tick(self, call: Call) -> None:
        self._counter_credit += COUNTERS_PER_CALL
        self._head_start -= len(self.ledger.live)
        if self._counter_credit >= len(self.ledger.live) or self._head_start > 0:
            self.counters(call)
        if self.ledger.exposed:
            self._byte_credit += BYTES_PER_CALL
            if self._byte_credit >= self._bytes_due:
                self.values(call)

    def everything(self, call: Call, sight: Sight = Sight.WINDOW) -> None:
        self.counters(call, sight)
        if self.ledger.exposed:
            self.values(call, sight)

    def before_pass(self, call: Call, nodes: list[Node]) -> None:
        """With many old graphs still alive, polling them all would make a loop quadratic."""
        if len(self.ledger.live) <= POLLED_PER_NODE * len(nodes) + POLLED_PER_PASS:
            self.everything(call)
        else:
            saves = [save for node in nodes for save in node.saves]
            self.check_counters(saves, call)
            self._check_values([save for save in saves if save in self.ledger.exposed], call)

    def counters(self, call: Call, sight: Sight = Sight.WINDOW) -> None:
        self._counter_credit = 0
        self.check_counters(list(self.ledger.live), call, sight)
        self._counters_checked = call

    def check_counters(self, saves: list[Save], call: Call, sight: Sight = Sight.WINDOW) -> None:
        writes: dict[object, Write] = {}
        for save in saves:
            counter = save.counter
            if counter is not None and (now := internals.version(counter)) != save.seen_version:
                before, save.seen_version = save.seen_version, now
                if now > before and not save.is_full:
                    write = self._unseen(save, call, sight, self._counters_checked)
                    write.before, write.after = before, now
                    if backward := self._accumulator(save.memory):
                        write.call, write.op, write.sight = backward, ACCUMULATE_OP, Sight.CALL
                    write = writes.setdefault((save.memory, before, write.since), write)
                    self.ledger.hit(save, Hit(write, True, contents.has_changed(save)))
        for write in writes.values():
            self.ledger.log([write], Verdict.SAVED)

    def values(self, call: Call, sight: Sight = Sight.WINDOW) -> int:
        """Compare fingerprints, and return what that cost."""
        saves = list(self.ledger.exposed)
        self._check_values(saves, call, sight)
        cost = sum(BYTES_PER_DIGEST + contents.byte_count(save.region) for save in saves)
        self._values_checked = call
        self._byte_credit, self._bytes_due = 0, cost
        return cost

    def _check_values(self, saves: list[Save], call: Call, sight: Sight = Sight.WINDOW) -> None:
        for save in saves:
            if contents.has_changed(save):
                write = self._unseen(save, call, sight, self._values_checked)
                self.ledger.hit(save, Hit(write, False, True))
                self.ledger.log([write], Verdict.SAVED)

    @staticmethod
    def _unseen(save: Save, call: Call, sight: Sight, checked: Call | None) -> Write:
        since = max(filter(None, (save.call, checked)), key=lambda call: call.time, default=None)
        version = save.seen_version
        return Write(
            call,
            call.op if sight is Sight.CALL else UNKNOWN_OP,
            save.memory,
            version,
            version,
            sight,
            since,
        )
