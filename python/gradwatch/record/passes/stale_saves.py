"""The saves that PyTorch refuses to unpack, put right where PyTorch knows better than the log."""

from collections.abc import Iterable

from torch import Tensor

from gradwatch.record import watches
from gradwatch.record.calls import stacks, storages
from gradwatch.record.calls.storages import Storage
from gradwatch.record.saves import graph, live, polling, writes
from gradwatch.record.saves.live import LiveSave
from gradwatch.record.torch import nodes, tensors
from gradwatch.record.torch.nodes import RealNode, Refusal
from gradwatch.trace.model import (
    UNKNOWN_OP,
    Call,
    KeptAs,
    KnownBy,
    Memory,
    Node,
    Region,
    Save,
    Write,
)


def refusals_of(node: Node, real: RealNode) -> list[tuple[str, Refusal]]:
    if node.name == "torch::autograd::CopySlices":
        runs_user_code = node.call is not None and node.call.op.endswith(".apply")
        refusal = None if runs_user_code else nodes.rehearse(real)
        return [("tensor", refusal)] if refusal else []
    return nodes.refusals(real) if nodes.PEEKS_AT_SAVED or not node.hooked else []


def refused_save(
    node: Node, real: RealNode, slot: str, refusal: Refusal, whole: Iterable[Node] = ()
) -> LiveSave:
    candidates = [
        one
        for one in live.of(node)
        if (one.save.slot.partition("[")[0] == slot or one.save.kept_as is KeptAs.GUESSED)
        and fits(one, refusal)
    ]
    candidates.sort(key=lambda one: not one.save.hits)  # with no counters, all of one shape fit
    exact = (one for one in candidates if one.save.version == refusal.expected)
    found = next(exact, None) or next(iter(candidates), None)
    if found is None:
        storage = _overwritten_result(node, slot, whole) or _overwritten_argument(node, refusal)
        found = placeholder(slot, node.call, refusal, storage)
        graph.attach(real, node, [found])
    save = found.save
    save.kept_as = KeptAs.CHECKED
    if save.version != refusal.expected:  # it was first seen after the write
        found.fingerprint = found.copy = None
    if save.version != refusal.expected or not any(hit.bumped for hit in save.hits):
        save.version, save.seen_version, save.hits = refusal.expected, refusal.expected, ()
        polling.account_for_bumps(found, refusal.found, _unexplained_write)
    return found


def moved_save(node: Node, real: RealNode, slot: str) -> LiveSave | None:
    """The save in that slot, if the tensor there has left the version at which it was recorded."""
    held = dict(nodes.saved_objects(real)).get(slot)
    one = next((one for one in live.of(node) if one.save.slot == slot), None)
    if one is None or not isinstance(held, Tensor) or tensors.version(held) == one.save.version:
        return None
    polling.account_for_bumps(one, tensors.version(held), _unexplained_write)
    return one


def fits(one: LiveSave, refusal: Refusal) -> bool:
    is_alike = one.counter is None and tuple(one.save.region.shape) == refusal.shape
    return is_alike or one.version == refusal.found


def placeholder(
    slot: str, call: Call | None, refusal: Refusal, storage: Storage | None = None
) -> LiveSave:
    """A save of which only PyTorch's error tells."""
    if storage is None and not nodes.PEEKS_AT_SAVED:
        watches.note_blind_spot("old_torch.stale_tensor")
    memory = (storage and storage.memory) or Memory(0, refusal.shape, None, None)
    region = Region(0, refusal.shape, (), None)
    save = Save(slot, call, memory, region, 0, refusal.expected, refusal.found)
    return LiveSave(save, storage or storages.nowhere())


def _overwritten_result(node: Node, slot: str, whole: Iterable[Node]) -> Storage | None:
    """Torch 2.8 never shows a stale tensor. An in-place op that follows its node still does."""
    calls = (user.call for user in whole if user.inputs[:1] == [node] and slot == "result")
    for call in filter(None, calls):
        storage = storages.known.get(call.arguments[0]) if call.arguments else None
        if storage and any(write.call is call for write in storage.writes or ()):
            return storage
    return None


def _overwritten_argument(node: Node, refusal: Refusal) -> Storage | None:
    """The one tensor of the node's call that has since gone through just those versions."""
    if (call := node.call) is None:
        return None
    fitting = set()
    for storage in filter(None, map(storages.known.get, (*call.arguments, *call.results))):
        later = [write for write in storage.writes or () if write.call.time >= call.time]
        is_older = (
            storage.origin is None or storage.origin.time <= call.time
        )  # addresses get reused
        left_expected = any(write.before == refusal.expected for write in later)
        if is_older and left_expected and later[-1].after == refusal.found:
            fitting.add(storage)
    return fitting.pop() if len(fitting) == 1 else None


def _unexplained_write(one: LiveSave, before: int, after: int) -> Write:
    call, memory = one.save.call, one.save.memory
    if call and _is_internal(memory, call, after):
        return Write(call, call.op, memory, before, after, KnownBy.INSIDE)
    now = stacks.capture(UNKNOWN_OP)
    if call and call.time > watches.unbroken_since:
        return Write(now, UNKNOWN_OP, memory, before, after, KnownBy.WINDOW, call)
    return Write(now, UNKNOWN_OP, memory, before, after, KnownBy.UNWATCHED)


def _is_internal(memory: Memory, call: Call, found: int) -> bool:
    """Whether nothing but the call that saved it can have had the tensor."""
    if memory.address:
        return not (memory.origin or memory.owners or memory.address in call.arguments)
    if memory.dtype is not None:  # it was seen, and has no storage to go by
        return False
    # It could be any tensor that has come to that version since.
    histories = [
        writes.without_storage,
        *(one.writes or () for one in storages.known.copy().values()),
    ]
    later = (write for history in histories for write in history if write.call.time > call.time)
    return not any(write.after == found for write in later)
