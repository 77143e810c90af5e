"""Building the records of autograd nodes from the log. Each is kept in its node's metadata."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, count, repeat
from operator import attrgetter, itemgetter
from typing import Any

from torch import Tensor

from gradwatch.record import watches
from gradwatch.record.calls import log, storages
from gradwatch.record.calls.entries import ADDRESS, BELOW, EDGES, ENTRY, Entry, maker
from gradwatch.record.calls.log import Results, ThreadLog
from gradwatch.record.saves import live
from gradwatch.record.saves.live import LiveSave, Packed
from gradwatch.record.torch import nodes, tensors
from gradwatch.record.torch.nodes import RealNode
from gradwatch.trace.model import IncidentKind, KeptAs, Node, Pass, blank

_NODE = "gradwatch"
_SAVES = "gradwatch.saves"
_LAST_PASS = "gradwatch.pass"
_PINNED = "gradwatch.pinned"
_SEARCHED = "gradwatch.searched"
"""Every save at or under this node has been recorded or freed."""
_LINKED = "gradwatch.linked"
"""Its record, once every node at or under it has one, with its inputs."""

Held = list[tuple[str, Tensor]]
"""The tensors in a node's slots."""

_node_of_edge = itemgetter(0)
_last_pass = attrgetter("last_pass")
_serials = count()
_searched_results = Results()
"""The ways into the graphs that were alive when they were searched."""


def record_of(real: RealNode) -> Node | None:
    return None if real is None else real.metadata.get(_NODE)


def is_logged(real: RealNode) -> bool:
    return ENTRY in real.metadata or _NODE in real.metadata


def is_any_alive() -> bool:
    """Whether some graph may hold a saved tensor."""
    return bool(live.by_save) or log.has_unsearched_results()


def under(roots: Iterable[RealNode]) -> Iterator[RealNode]:
    """The real nodes under these, nearest first."""
    queue = list(dict.fromkeys(roots))
    seen = {None, *queue}
    for real in queue:
        yield real
        for source, _ in (edges := real.next_functions):
            if source not in seen:
                seen.add(source)
                queue.append(source)
        real.metadata.setdefault(EDGES, edges)


def real_nodes(roots: list[RealNode]) -> dict[Node, RealNode]:
    """The real node of each record under these, nearest first. It keeps their graph alive."""
    return {real.metadata[_LINKED]: real for real in under(roots)}


def live_saves(real: RealNode) -> list[LiveSave]:
    """Those that the node holds, and those of its call that are held elsewhere."""
    metadata = real.metadata
    found: list[LiveSave] = metadata.get(_SAVES, [])
    if (entry := maker(metadata)) and entry.saves:
        return found + [save for _, reference in entry.saves if (save := reference())]
    return found


def catch_up(after_a_write: bool = False) -> None:
    """Record every saved tensor of the live graphs that are only logged."""
    log.make_deferred_live()
    own = log.here.log
    for thread in log.threads.members():
        if thread.results and (thread is own or not _is_in_another_pass(thread)):
            search(thread, after_a_write=after_a_write)


def _is_in_another_pass(thread: ThreadLog) -> bool:
    """Its engine frees saved tensors at any moment, and holds no lock for that."""
    own = log.here.log
    works_for_it = not own.passes and nodes.running_node() is not None  # as a GPU's thread does
    return thread is not own and thread.passes > 0 and not works_for_it


def _can_look_around() -> bool:
    return not any(map(_is_in_another_pass, log.threads.members()))


def search(thread: ThreadLog, after_a_write: bool = False) -> None:
    log.make_deferred_live()
    roots = []
    for tensor, version, real in thread.take_results().alive():
        if not ((run := real.metadata.get(_LAST_PASS)) and run.frees_all):
            roots.append(real)
            _searched_results.add(tensor, version)
    for real, entry in _claim(roots, _SEARCHED, {}).items():
        if _NODE not in real.metadata and (held := _held(real, entry)):
            _describe(real, entry, held)
            _follow(real, held, may_be_stale=after_a_write or entry is None)
        real.metadata[_SEARCHED] = True


def drop_freed(thread: ThreadLog, is_freed: Callable[[RealNode], bool]) -> None:
    """After a backward, keep in the log only the graphs that it left, such as a generator's.

    Their own backward usually comes next. If they outlived the previous pass too, they may be
    here to stay, and are searched once and for all.
    """
    left = [item for item in thread.take_results().alive() if not is_freed(item[2])]
    has_unseen_calls, thread.has_unseen_calls = thread.has_unseen_calls, False
    if not left:
        return
    for tensor, version, real in left:
        (_searched_results if _SEARCHED in real.metadata else thread.results).add(tensor, version)
    pending, seen, now = [real for _, _, real in left], {None}, next(watches.clock)
    is_lasting = False
    while pending:
        if (real := pending.pop()) not in seen and _SEARCHED not in (metadata := real.metadata):
            seen.add(real)
            if not (nodes.slots(real) and is_freed(real)):
                pending += [source for source, _ in real.next_functions]
                if entry := maker(metadata):
                    is_lasting |= entry.call.time < thread.last_pass_at
                    for storage in filter(
                        None, map(storages.known.get, entry.used + entry.call.results)
                    ):
                        storage.used = now
    if is_lasting or has_unseen_calls:
        search(thread)


class Unfollowed(list[RealNode]):
    """Nodes whose saves are only described. Their pass will free them, most likely unwritten."""

    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__

    def __init__(self) -> None:
        self._thread = log.here.log

    def make_live(self) -> None:
        if not _is_in_another_pass(self._thread):
            while self:
                real = self.pop()
                _follow(real, nodes.saved_tensors(real))
            log.end_deferring(self)


def record(roots: list[RealNode], unfollowed: Unfollowed | None = None) -> list[Node]:
    """The records of these nodes, linked to those of all that lies under them."""
    log.make_deferred_live()
    records: dict[RealNode, Any] = {}
    found = _claim(roots, _LINKED, records)
    # Inputs are older than their users, unless they are leaves or were made on another thread.
    pending, known = sorted(found, key=nodes.sequence_number, reverse=True), len(records)
    while pending:
        if (real := pending.pop()) in records:
            continue
        metadata = real.metadata
        inputs: list[Any] = [*map(records.get, metadata[EDGES])]
        if None in inputs:
            pending += real, *metadata[EDGES]
            continue
        if _NODE in metadata:
            node = metadata[_NODE]
        else:
            node = _describe(real, entry := found[real], held := _held(real, entry))
            if held and entry and unfollowed is not None:
                unfollowed.append(real)
            elif held:
                _follow(real, held, may_be_stale=entry is None)
        node.serial, node.inputs = next(_serials), inputs
        records[real] = metadata[_LINKED] = metadata[_SEARCHED] = node
    if unfollowed:
        log.defer(unfollowed)
    for node in filter(_last_pass, [*records.values()][known:][::-1]):
        _hand_down(node)
    for recording in watches.audience():
        recording.nodes_recorded += len(found)
    return [records[real] for real in roots]


def record_call(entry: Entry, roots: list[RealNode], saves_only: bool) -> dict[RealNode, Node]:
    """Record one call's own nodes, for what would be gone by the time that they are needed."""
    made: dict[RealNode, Node] = {}
    pending, seen = roots[:], {None}
    while pending:
        if (real := pending.pop()) not in seen and _is_within(real, entry):
            seen.add(real)
            if _LINKED in (metadata := real.metadata):
                continue
            if entry.end - entry.first > len(seen) - 1:  # or else that was the last of them
                metadata[EDGES] = sources = [*filter(None, map(_node_of_edge, real.next_functions))]
                pending += sources
            held = _held(real, entry)
            if held or not saves_only:
                if _NODE not in metadata:
                    _describe(real, entry, held)
                    if held:
                        _follow(real, held)
                made[real] = metadata[_NODE]
    return made


def find(wanted: Iterable[Node | None]) -> dict[Node, RealNode]:
    """The real nodes of those records that a live tensor leads to, newest graphs first."""
    missing, found = set(wanted) - {None}, {}
    seen: set[RealNode] = set()
    for results in (log.here.log.results, _searched_results if _can_look_around() else Results()):
        for _, _, root in results.newest_first():
            pending = [root]
            while pending and missing:
                if (real := pending.pop()) is not None and real not in seen:
                    seen.add(real)
                    pending += [source for source, _ in real.next_functions]
                    if (node := record_of(real)) in missing and node:
                        missing.remove(node)
                        found[node] = real
            if not missing:
                return found
    return found


def live_roots(since: int) -> list[RealNode]:
    """The nodes of the live results of calls since that time. Search first."""
    roots: list[RealNode] = []
    for _, _, real in _searched_results.newest_first() if _can_look_around() else ():
        if (entry := real.metadata.get(ENTRY)) and entry.call.time < since:
            break
        roots.append(real)
    return roots[::-1]


def mark_run(real: RealNode, run: Pass) -> None:
    """The nodes under it learn of that pass if they are ever recorded."""
    metadata = real.metadata
    metadata[_LAST_PASS] = run
    if (node := metadata.get(_NODE)) and not node.leaf:
        node.last_pass = run
    if run.frees_all:
        metadata[_SEARCHED] = True


def attach(real: RealNode, node: Node, saves: list[LiveSave]) -> None:
    """Give a node saves that last as long as it does."""
    real.metadata[_SAVES] = [*real.metadata.get(_SAVES, ()), *saves]
    live.give_to(node, saves)


def _hand_down(node: Node) -> None:
    run: Pass = _last_pass(node)
    for source in node.inputs:
        is_older = source.last_pass is None or source.last_pass.call.time < run.call.time
        is_spared = run.has_inputs and not run.retain_graph and live.of(source)
        if is_older and not (source.leaf or is_spared):
            source.last_pass = run


def _is_within(real: RealNode, entry: Entry) -> bool:
    return entry.first <= nodes.sequence_number(real) < entry.end


def pin_entries(roots: list[RealNode]) -> None:
    """Before a pass that builds a graph, which may keep a call's inner node and drop its result."""
    for real, entry in _claim(roots, _PINNED, {}).items():
        real.metadata[_PINNED] = True
        if entry and ENTRY not in real.metadata:
            real.metadata.setdefault(BELOW, entry)


def _claim(
    roots: list[RealNode], done: str, marks: dict[RealNode, Any]
) -> dict[RealNode, Entry | None]:
    """The nodes under the roots that are not marked `done`, each with the call that made it.

    Only a call's result carries its entry, and the call's other nodes are found under that.
    One that is first met from elsewhere is put off, since its own call may yet lead to it.
    `marks` gets the mark of each node at which the walk stopped.
    """
    found: dict[RealNode, Entry | None] = {}
    pending: list[tuple[RealNode, Entry | None]] = [*zip(roots, repeat(None))]
    put_off: list[tuple[RealNode, Entry | None]] = []
    while source := pending or put_off:
        real, entry = source.pop()
        if metadata := real.metadata:
            if real in found:
                continue
            if done in metadata:
                marks[real] = metadata[done]
                continue
            entry = maker(metadata) or entry
        if not (entry and entry.first <= nodes.sequence_number(real) < entry.end):
            if type(real) is nodes.AccumulateGrad:
                found[real], metadata[EDGES] = None, ()
                continue
            if source is pending:
                put_off.append((real, None))
                continue
            unseen = chain(reversed(log.here.log.unseen), filter(None, [log.building()]))
            entry = next((one for one in unseen if _is_within(real, one)), None)
        found[real] = entry
        metadata[EDGES] = sources = [*filter(None, map(_node_of_edge, real.next_functions))]
        pending += zip(sources, repeat(entry))
    return found


def _held(real: RealNode, entry: Entry | None) -> Held | None:
    """None if it has no slots. Where looking means unpacking, that must run no hook."""
    if not nodes.slots(real):
        return None
    return (
        [] if (entry.hooked if entry else not nodes.PEEKS_AT_SAVED) else nodes.saved_tensors(real)
    )


def _describe(real: RealNode, entry: Entry | None, held: Held | None) -> Node:
    """The record is put on the node last, so that an interrupt cannot leave half of one there."""
    metadata, node = real.metadata, blank(Node)
    node.name, node.priority = real.name(), nodes.sequence_number(real)
    node.call = call = entry.call if entry else None
    node.serial, node.inputs = next(_serials), []
    if type(real) is nodes.AccumulateGrad:
        _describe_leaf(node, real.variable)
        metadata[_NODE] = node
        return node
    node.shape, node.dtype = nodes.result_form(real)
    if _LAST_PASS in metadata:
        node.last_pass = metadata[_LAST_PASS]
    if held:
        node.saves = [live.describe(slot, tensor, call) for slot, tensor in held]
    elif held is not None and entry and not entry.hooked:
        node.saves_unseen = nodes.is_freed(real)
    if entry:
        if ENTRY in metadata and metadata[ENTRY] is entry:
            node.is_result, node.result_address = True, metadata.get(ADDRESS, 0)
        elif not entry.call.results:
            node.is_result = node.priority + 1 == entry.end
        node.hooked = entry.hooked
        if entry.saves:
            _take_share(real, node, entry)
    elif held is not None:
        for recording in watches.audience():
            recording.unwatched_nodes = True
    metadata[_NODE] = node
    return node


def _describe_leaf(node: Node, tensor: Tensor) -> None:
    node.name = "AccumulateGrad"
    node.leaf = storages.memory_of(tensor)
    node.identity, node.is_parameter = tensors.identity(tensor), tensors.is_parameter(tensor)
    node.shape, node.dtype = tensors.shape(tensor), tensor.dtype
    if node.leaf.owners and len(node.leaf.owners) > 1:
        node.leaf_offset = tensors.region(tensor).offset


def _follow(real: RealNode, held: Held, may_be_stale: bool = False) -> None:
    """Make live saves of those in its slots that it still holds."""
    metadata, in_slots = real.metadata, dict(held)
    node, saves = metadata[_NODE], metadata.setdefault(_SAVES, [])
    for save in node.saves:
        if save.slot in in_slots and save.kept_as is KeptAs.CHECKED:
            saves.append(one := live.follow(save, in_slots[save.slot]))
            one.node = node
    if may_be_stale:
        _ask_for_versions(real, saves)


def _ask_for_versions(real: RealNode, saves: list[LiveSave]) -> None:
    """These may be stale already, and only PyTorch's refusal tells at which version they were."""
    for slot, refusal in nodes.refusals(real):
        for one in (one for one in saves if one.save.slot.partition("[")[0] == slot):
            save = one.save
            if refusal.kind is IncidentKind.VERSION and save.version == refusal.found:
                save.version = save.seen_version = refusal.expected
                one.forget_values()


def _take_share(real: RealNode, node: Node, entry: Entry) -> None:
    """A node that hides its saves also hides the number of the node inside that made them."""
    takes_all = nodes.may_hide_saves(real)
    share = (ref() for number, ref in entry.saves if takes_all or number == node.priority)
    live.give_to(node, [save for save in share if save and save.node is None])
    for slot, held in nodes.saved_objects(real) if nodes.PEEKS_AT_SAVED else ():
        if isinstance(held, Packed) and held.live:
            held.live.save.slot = slot
