"""The writes that calls make, and what they do to the live saves on their memory."""

from collections import defaultdict, deque
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradwatch.record import watches
from gradwatch.record.calls import log, storages
from gradwatch.record.calls.storages import Storage
from gradwatch.record.saves import gradients, graph, live
from gradwatch.record.saves.live import LiveSave
from gradwatch.record.silent import fingerprints
from gradwatch.record.torch import nodes, ops, tensors
from gradwatch.trace.frames import instruction_key, user_frame
from gradwatch.trace.model import (
    MOST_HITS,
    Call,
    Hit,
    KeptAs,
    KnownBy,
    Region,
    Target,
    Verdict,
    Write,
    blank,
)

_UNSAVED, _UNHELD = Verdict.UNSAVED, Verdict.UNHELD  # Python 3.11 is slow to find an enum's member
_UNCHECKED = (KeptAs.STASHED, KeptAs.REREAD)

without_storage: deque[Write] = deque(maxlen=64)
"""The latest writes to sparse tensors and the like, which only versions can link to a save."""


class Change(NamedTuple):
    tensor: Tensor
    storage: Storage
    before: int
    after: int
    region: Region | None = None
    """None for the whole tensor."""


def prepare(saves: list[LiveSave], region: Region) -> None:
    """Fingerprint what a coming write could change, to tell afterwards whether it did."""
    for one in saves:
        hits = one.save.hits
        is_known_changed = hits and hits[-1].changed is not False
        if not is_known_changed:
            if not one.fingerprint and one.overlaps(region):
                one.take_fingerprint()
        elif one.can_compare_at_once and not one.is_stale and one.overlaps(region):
            one.before_write = fingerprints.take(one.storage(), one.save.region)


def drop_freed_unwatched(saves: list[LiveSave]) -> None:
    """Between two watches, a backward may have freed them without our knowing."""
    old = [
        one.node
        for one in saves
        if not one.writes_met
        and not (one.save.call and one.save.call.time > watches.unbroken_since)
    ]
    for node, real in graph.find(old).items() if old else ():
        if not node.hooked and nodes.is_freed(real):
            node.freed_unwatched = True
            for one in live.of(node):
                one.release()


def record(
    call: Call,
    changes: Sequence[tuple[Tensor, Storage, int, int, Region | None]],
    operands: list[Tensor],
) -> list[LiveSave]:
    """Record the writes of one call, and return the saves that they reached."""
    step, chore = (thread := log.here.log).step, thread.chore
    if chore:
        call = _as_one_event(call)
    if step and step.time < call.time and user_frame(step) == user_frame(call):
        call.step = step
    by_verdict: dict[Verdict, list[Write]] = defaultdict(list)
    contested: dict[Storage, list[tuple[Write, Tensor]]] = {}
    for tensor, storage, before, after, region in changes:
        write = blank(Write)
        write.call, write.op = call, call.op
        write.before, write.after = before, after
        write.memory = storage.memory or storage.describe(tensor)
        if storage.aliases:
            if call.arguments.count(storage.address) > 1:  # its own node may save the other part
                write.region = region or tensors.region(tensor)
            write.own_counter = storage.has_own_counter(tensor, call.time)
            if write.own_counter and not write.memory.parameter and log.has_unsearched_results():
                storage.mark_scratch()
        if storage.is_gradient and len(changes) == 1 and not (call.step or write.own_counter):
            gradients.follow(storage, tensor)
        if not storage.links_aliases:
            without_storage.append(write)
        storage.add_write(write)
        if storage.saves or storage.waiting:
            write.region = region or tensors.region(tensor)
            contested.setdefault(storage, []).append((write, tensor))
        elif not (call.step or chore) or write.memory.parameter or tensor.requires_grad:
            by_verdict[storage.fate or _harmless(storage)].append(write)
    reached: list[LiveSave] = []
    for storage, made in contested.items():
        saves = live.on(storage)
        hit = [one for one in saves if _meet(one, storage, made, operands)]
        if hit or storage.waiting:
            verdict = Verdict.SAVED
        else:
            verdict = Verdict.UNTOUCHED if saves else _harmless(storage)
        by_verdict[verdict].extend(write for write, _ in made)
        reached += hit
    for recording in watches.audience():
        recording.add_writes(call, by_verdict)
    return reached


def _as_one_event(call: Call) -> Call:
    """A step that is a chore stands for its calls, since other runs of it go unseen."""
    step, chore = log.here.log.step, log.here.log.chore
    return step if step and step is chore and not graph.is_any_alive() else call


def tell(writes: list[Write], verdict: Verdict) -> None:
    for recording in watches.audience():
        recording.add_writes(writes[0].call, {verdict: writes})


def _harmless(storage: Storage) -> Verdict:
    if storage.fate or not storage.used:
        return storage.fate or _UNSAVED
    is_new = storage.origin and storage.origin.time > log.here.log.last_pass_at
    return _UNSAVED if is_new else _UNHELD


def _meet(
    one: LiveSave, storage: Storage, made: list[tuple[Write, Tensor]], operands: list[Tensor]
) -> bool:
    """Whether a call's writes to a storage spoil this save. Several weights may share one."""
    save = one.save
    overlapping = [pair for pair in made if one.storage is storage and one.overlaps(pair[0].region)]
    write, tensor = (overlapping or made)[0]
    _withdraw_guess(one, write)
    bumped = _take_bump(one, write)
    if save.call is write.call and not bumped:
        return False
    if one.refills and write.call.frames[:1] in one.refills:
        if not save.hits:
            one.release()  # its values tell nothing now, and the run that wrote has its own save
        return False
    if bumped:
        write.own_counter = False
    elif (
        overlapping and write.after > write.before and not write.target and one.counter is not None
    ):
        write.own_counter = True
    is_held_itself = save.kept_as in _UNCHECKED and save.identity == tensors.identity(tensor)
    if is_held_itself and write.op in ops.RESHAPE_IN_PLACE:
        save.region = tensors.region(tensor)
    changed = one.is_known_to_differ() if overlapping else False
    if overlapping and changed is False:
        one.restored_at = write.call.time
    found, one.before_write = one.before_write, None
    is_idle = changed is False or fingerprints.differs(found, one.storage(), save.region) is False
    if overlapping and is_idle:
        one.idle_places |= {instruction_key(write.call)}
    is_spoiled = bumped or not (is_idle or save.unread)
    if is_spoiled:
        write.target = write.target or describe_target(write, tensor, operands)
        one.add_hit(Hit(write, bumped, changed, one.values_now()))
    one.writes_met, one.met_at = one.writes_met + 1, write.call.time
    if one.writes_met >= MOST_HITS:
        one.wait_for_backward()
    return is_spoiled


def _withdraw_guess(one: LiveSave, write: Write) -> None:
    """A poll may have noticed this write while it was still under way."""
    save = one.save
    if save.hits:
        guess = save.hits[-1].write
        if guess.known_by in (KnownBy.WINDOW, KnownBy.LINE) and guess.call.time > write.call.time:
            save.hits, save.seen_version = save.hits[:-1], guess.before


def _take_bump(one: LiveSave, write: Write) -> bool:
    seen, now = one.save.seen_version, one.version
    if one.counter is None and write.before == seen and not write.own_counter:
        now = write.after
    one.save.seen_version = now
    return now > seen


def rebind(call: Call, tensor: Tensor, old: Storage, old_region: Region) -> list[LiveSave]:
    """`tensor.data = ...` swapped its memory under every node that saved this very tensor."""
    if storages.of(tensor) is old and tensors.region(tensor) == old_region:
        return []
    call = _as_one_event(call)
    version, was_saved = tensors.version(tensor), bool(live.on(old) or old.waiting)
    reached = move(tensor, old, old_region)
    write = Write(call, call.op, storages.memory_of(tensor), version, version)
    for memory in filter(None, (old.memory, write.memory)):
        memory.rebound_at = call.time
    for one in reached:
        write.target = write.target or describe_target(write, tensor, [])
        one.add_hit(Hit(write, False, one.is_known_to_differ(), one.values_now()))
    tell([write], Verdict.SAVED if reached else Verdict.UNTOUCHED if was_saved else _harmless(old))
    return reached


def move(tensor: Tensor, old: Storage, old_region: Region) -> list[LiveSave]:
    """Follow a tensor to other memory. Returns the saves that now read it there."""
    new, region = storages.of(tensor), tensors.region(tensor)
    memory, moved = new.evidence(tensor), []
    if old.memory and old.memory.owners and old_region.offset in old.memory.owners:
        memory.owners = {
            **(memory.owners or {}),
            region.offset: old.memory.owners[old_region.offset],
        }
        memory.parameter = old.memory.parameter
    for one in live.on(old) + live.waiting_on(old):
        save = one.save
        one.join(new)  # views of the old memory still share its counter
        is_itself = save.identity == tensors.identity(tensor)
        # A recomputation takes its slices anew, from wherever the whole then lies.
        is_part = save.kept_as is KeptAs.REREAD and region == old_region and one.overlaps(region)
        if (is_itself or is_part) and not save.unread:
            save.rebound_from, save.memory = save.address, memory
            save.region = region if is_itself else save.region
            one.storage = new
            if new is not old and old.saves:
                old.saves.discard(one)
            moved.append(one)
    return moved


def note_detach(call: Call, tensor: Tensor, saves: list[LiveSave]) -> None:
    for one in saves:
        is_itself = one.save.identity == tensors.identity(tensor)
        if is_itself and one.save.kept_as is KeptAs.CHECKED and nodes.of(tensor) is not None:
            one.save.detached_by = call


def describe_target(write: Write, tensor: Tensor, operands: list[Tensor]) -> Target:
    identity, whole = tensors.identity(tensor), tensors.base(tensor)
    fit = (operand.dtype in (tensor.dtype, torch.bool) for operand in operands)
    return Target(
        identity,
        storages.of(tensor).alias_chain(identity, write.call.time),
        leaf=whole.is_leaf and tensor.requires_grad,
        has_grad=whole.is_leaf and whole.grad is not None,
        no_grad=not torch.is_grad_enabled(),
        parameter=isinstance(whole, torch.nn.Parameter),
        operands_need_grad=any(other.requires_grad for other in operands if other is not tensor),
        same_out_of_place=ops.has_like_twin(write.op, tensor) and all(fit),
    )
