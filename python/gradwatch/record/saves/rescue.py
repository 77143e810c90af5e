"""`--keep-going`: letting a node read the copy of a save in place of the overwritten tensor.

A slot gets saved-tensor hooks for that. PyTorch checks no version under hooks, so these do.
"""

from collections.abc import Iterable
from functools import partial

from torch import Tensor

from gradwatch.record import watches
from gradwatch.record.saves import graph
from gradwatch.record.saves.live import LiveSave, Packed
from gradwatch.record.silent import copies
from gradwatch.record.torch import modes, nodes, tensors
from gradwatch.record.torch.nodes import RealNode
from gradwatch.trace.model import KeptAs


def is_wanted() -> bool:
    """By a watch that this thread reports to."""
    return watches.options.keep_going and any(one.options.keep_going for one in watches.audience())


def pack(one: LiveSave | None, tensor: Tensor) -> Packed:
    with modes.no_function_modes():
        return Packed(one, (tensor.detach(), tensors.version(tensor)))


def unpack(packed: Packed) -> Tensor:
    one, (tensor, version) = packed.live, packed.payload
    with modes.no_function_modes():
        if one and one.is_rescued:
            return old_values(one, tensor)
        if tensors.version(tensor) != (expected := one.save.version if one else version):
            raise nodes.version_error(tensor, expected)
    return tensor  # type: ignore[no-any-return]


nodes.allow_to_run(unpack)


def old_values(one: LiveSave, tensor: Tensor) -> Tensor:
    assert one.copy
    copies.note_memory_held(one.copy)  # an earlier cell may have made the copy
    with modes.unobserved():
        # Saves share their copies, and a custom backward may write to what it is given.
        values, may_write = one.copy.values, nodes.may_hide_saves(nodes.running_node())
        return copies.read_like(values.clone() if may_write else values, tensor)


def hook_before_history_moves(saves: Iterable[LiveSave]) -> None:
    """Hooks note the tensor's node as they are put on, and second derivatives go through that."""
    waiting = [one for one in saves if one.copy and _lacks_hooks(one)]
    found = graph.find(one.node for one in waiting) if waiting else {}
    for one in waiting:
        if not (one.node in found and one.node and _put_hooks(one, found[one.node])):
            one.copy = None


def give_copy(one: LiveSave, real: RealNode) -> bool:
    """Have this pass read the save's copy. False if that cannot be done exactly."""
    can_be_given = one.copy is not None and not nodes.are_tangents_made()
    if can_be_given and one.save.kept_as is KeptAs.CHECKED:
        one.is_rescued = one.has_hooks or _put_hooks(one, real)
    return one.is_rescued


def _lacks_hooks(one: LiveSave) -> bool:
    return one.save.kept_as is KeptAs.CHECKED and not one.has_hooks


def _put_hooks(one: LiveSave, real: RealNode) -> bool:
    if one.counter is not None and _is_as_recorded(one, real):
        one.has_hooks = nodes.hook_slot(real, one.save.slot, partial(pack, one), unpack)
    return one.has_hooks


def _is_as_recorded(one: LiveSave, real: RealNode) -> bool:
    """A write that came before the save was recorded would have spoiled its copy too."""
    save, slot = one.save, one.save.slot.partition("[")[0]
    # PyTorch tells only of the first stale tensor in a list, so those that are known stand aside.
    listed = (other for other in graph.live_saves(real) if other.save.slot.startswith(f"{slot}["))
    known = [other for other in listed if other.has_hooks and other.copy and not other.is_rescued]
    try:
        for other in known:
            other.is_rescued = True
        refusal = dict(nodes.refusals(real)).get(slot)
    finally:
        for other in known:
            other.is_rescued = False
    if refusal is None:
        return one.version == save.version
    return (refusal.expected, refusal.found) == (save.version, one.version)
