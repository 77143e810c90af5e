"""What one call does to the way back: it cuts it, or hands on the marks of earlier cuts."""

from collections.abc import Hashable, Sequence
from types import FrameType
from typing import Any

import numpy as np
from torch import Tensor

from gradwatch.record.calls import log, stacks, storages
from gradwatch.record.calls.entries import ENTRY
from gradwatch.record.cuts import bypasses, following, marks, sketches
from gradwatch.record.cuts.marks import Marks
from gradwatch.record.torch import modes, nodes, ops, tensors
from gradwatch.record.torch.ops import Kind, Op
from gradwatch.trace.cuts import Gap, GapKind
from gradwatch.trace.frames import instruction_key
from gradwatch.trace.model import GRADIENT_OP, Call

MOST_EXITS = 32
_PLAIN = Kind.PLAIN
_WRITING = (Kind.IN_PLACE, Kind.REBIND)

_KINDS = {
    "detach": GapKind.DETACH,
    ".data": GapKind.DATA,
    **dict.fromkeys(("item", "tolist", "__float__", "__int__", "__index__"), GapKind.NUMBER),
    **dict.fromkeys(("numpy", "__array__"), GapKind.ARRAY),
}
_CONSTRUCTORS = ("tensor", "as_tensor", "asarray", "new_tensor")
_WITHOUT_SLOPE = (*nodes.FLAT_OPS, "floor_divide", "floordiv", "heaviside", "histc")
_FROM_PYTHON = (float, np.ndarray, np.generic)

exits: dict[Hashable, Gap] = {}
"""The last call from each place that handed values to Python, since the last backward."""


def note(
    op: Op,
    call: Call,
    args: Any,
    kwargs: dict[str, Any],
    operands: list[Tensor],
    result: Any,
    made_node: bool,
) -> None:
    """For each call while following is on."""
    following.spend(following.COST_OF_CALL if made_node else following.COST_OF_CALL_WITHOUT_NODE)
    if op.kind in _WRITING and len(operands) > 1 and args and args[0] is operands[0]:
        bypass = bypasses.kind_of(call, operands[0])
        if bypass and not (call.in_backward or modes.is_transforming()):
            _note_bypass(bypass, call, operands[0], operands[1:])
        if bypass is GapKind.WEIGHT:
            return
    if made_node and type(result) is Tensor and nodes.is_flat(nodes.of(result)):
        following.note_gap()
    is_grad_enabled = modes.is_grad_enabled()
    if made_node and is_grad_enabled and _is_uneventful(op, operands, result):
        return
    if operands and result is operands[0] and op.kind is _PLAIN and not ops.may_write(kwargs):
        return  # as `contiguous()` and `to()` mostly do
    if call.in_backward or not (operands or exits) or modes.is_transforming():
        return
    if op.kind is Kind.REBIND:
        return
    read = operands[1:] if op.name == "new_tensor" else ops.values_read(op, operands)
    attached = _attached(read)
    carried = arriving(call, read, exits and _takes_numbers(op, (*args, *kwargs.values())))
    if is_grad_enabled and not attached:
        carried = _with_frozen(call, read, carried)
    if not (attached or carried):
        return
    kind = _KINDS.get(op.name)
    if kind in (GapKind.NUMBER, GapKind.ARRAY):
        _note_exit(kind, call, attached, carried)
        return
    changed = [] if op.kind is Kind.NORM else ops.expected_targets(op, args, kwargs)
    made = [one for one in tensors.among((result,)) if id(one) not in map(id, operands)]
    cut_off = [one for one in made if nodes.of(one) is None]
    if attached:  # as `broadcast_tensors` does, it may hand back a view of a constant beside them
        constants = {*tensors.tensor_addresses(read)} - {*tensors.tensor_addresses(attached)}
        cut_off = [one for one in cut_off if tensors.address(one) not in constants]
    cut_off += [one for one in changed if not one.requires_grad]
    if carried and is_grad_enabled:
        _feed([*made, *map(tensors.base, changed)], carried)
    if cut_off:
        if attached and args and type(args[0]) in (list, tuple):
            call.listed = tensors.addresses(args[0])
        kind = kind or _kind_of(op, cut_off[0], read, attached, is_grad_enabled)
        _mark(op, cut_off, operands, sketches.onward(kind, call, attached, carried))


def _is_uneventful(op: Op, operands: list[Tensor], result: Any) -> bool:
    """Its one result is on the graph, and nothing that it read has come through a gap."""
    made = operands[0] if op.name == "__setitem__" else result
    if exits or type(made) is not Tensor or not made.requires_grad:
        return False
    for storage in filter(None, map(storages.known.get, tensors.tensor_addresses(operands))):
        if storage.marks or storage.bypasses or (storage.origin and storage.origin.gradients_off):
            return False
    return True


def _note_bypass(kind: GapKind, call: Call, target: Tensor, values: list[Tensor]) -> None:
    bypasses.note(kind, call, target, _attached(values), arriving(call, values))


def note_new_leaf(call: Call, made: Tensor, given: Tensor) -> None:
    """`Parameter(given)` or `Variable(given)`."""
    if call.in_backward or modes.is_transforming():
        return
    if tensors.is_parameter(made):
        _note_bypass(GapKind.WEIGHT, call, made, [given])
    elif _attached([given]):
        marks.put_on_alias(made, (sketches.sever(GapKind.COPY, call, [given]),), given)


def note_gradient(gradient: Tensor, caller: FrameType | None) -> None:
    """The user's code reads a `.grad`. The graph that it came from may be gone."""
    if not gradient.requires_grad and nodes.running_node() is None:
        gap = sketches.gap(GapKind.GRADIENT, stacks.capture(GRADIENT_OP, caller), (), severs=True)
        marks.put_on_memory(gradient, (gap,))


def before_detach(call: Call, tensor: Tensor) -> None:
    """After `detach_()` nothing leads to the graph any more."""
    following.begin_at_new_cut(call, [tensor])
    if following.is_on and tensor.requires_grad and not call.in_backward:
        marks.put_on_alias(tensor, (sketches.sever(GapKind.DETACH, call, [tensor]),), tensor)


def arriving(call: Call, read: list[Tensor], takes_numbers: object = False) -> Marks:
    """The gaps that these operands came through, but for those that their own graphs lead to."""
    found: list[Gap] = []
    for tensor in read:
        storage = storages.known.get(tensors.address(tensor))
        found += storage.bypasses if storage else ()
        if tensors.is_parameter(tensor):
            continue
        origin = storage.origin if storage else None
        if tensor.requires_grad and _is_attached(tensor):
            takes_numbers = takes_numbers or (origin is None and tensor.is_leaf)
            continue
        takes_numbers = takes_numbers or origin is None  # no call shows `from_numpy`
        if storage and storage.marks:
            found += marks.of(tensor)
        elif origin and origin.gradients_off and not tensor.requires_grad:
            found.append(sketches.gap(GapKind.GRADIENTS_OFF, origin, (), severs=True))
    if takes_numbers and exits:
        found.append(sketches.gap(GapKind.RETURN, call, list(exits.values())))
    return marks.joined(found) if found else ()


def _attached(read: list[Tensor]) -> list[Tensor]:
    return [one for one in read if one.requires_grad and _is_attached(one)]


def _is_attached(tensor: Tensor) -> bool:
    """For a tensor that claims to require grad, as a view that is made under `no_grad` does too."""
    base = tensors.base(tensor)
    if base is tensor or not base.requires_grad:
        return True
    return tensors.version(tensor) > 0 or nodes.of(tensor) is not None  # see `nodes.as_it_stands`


def _takes_numbers(op: Op, args: Sequence[Any]) -> bool:
    return op.name in _CONSTRUCTORS or any(isinstance(one, _FROM_PYTHON) for one in args)


def _with_frozen(call: Call, read: list[Tensor], carried: Marks) -> Marks:
    """The first frozen layer stands for all."""
    frozen = [one for one in read if tensors.is_parameter(one)]
    if not frozen or any(gap.kind is GapKind.FROZEN for gap in carried):
        return carried
    return (*carried, sketches.gap(GapKind.FROZEN, call, map(sketches.leaf, frozen), severs=True))


def _note_exit(kind: GapKind, call: Call, attached: list[Tensor], carried: Marks) -> None:
    if attached and all(map(_is_from_before_last_pass, attached)):
        return  # a loss that is logged after its backward
    if not attached and all(gap.kind in (GapKind.RETURN, GapKind.FROZEN) for gap in carried):
        return
    (gap,) = sketches.onward(kind, call, attached, carried)
    last = exits.get(key := instruction_key(call))
    # `torch.Tensor(losses)` converts each item. Of a loop's `.item()` calls, few may go on.
    if last and last.call and call.op == "__float__" and _has_same_stack(last.call, call):
        gap.inputs = [*dict.fromkeys((*last.inputs, *gap.inputs))][-MOST_EXITS:]
    exits[key] = gap
    if len(exits) > MOST_EXITS:
        del exits[next(iter(exits))]


def _has_same_stack(one: Call, other: Call) -> bool:
    return one.scope is other.scope and one.frames == other.frames


def _is_from_before_last_pass(tensor: Tensor) -> bool:
    real = storages.node_of(tensor)
    entry = None if real is None else real.metadata.get(ENTRY)
    return entry is not None and entry.call.time < log.here.log.last_pass_at


def forget_exits() -> None:
    exits.clear()


def _feed(results: list[Tensor], carried: Marks) -> None:
    if cuts := tuple(gap for gap in carried if gap.kind is not GapKind.FROZEN):
        for real in filter(None, map(nodes.of, results)):
            sketches.feed(real, cuts)
            following.note_gap()


def _kind_of(
    op: Op, result: Tensor, read: list[Tensor], attached: list[Tensor], is_grad_enabled: bool
) -> GapKind | None:
    """None for a call that would have kept the graph, had its operands had one."""
    if not is_grad_enabled:
        return GapKind.GRADIENTS_OFF
    if not tensors.is_continuous(result):
        return GapKind.CHOICE if any(map(tensors.is_continuous, read)) else None
    return GapKind.COPY if attached or op.name.strip("_") in _WITHOUT_SLOPE else None


def _mark(op: Op, results: list[Tensor], operands: list[Tensor], gaps: Marks) -> None:
    for tensor in results:
        address = tensors.address(tensor)
        parent = next((one for one in operands if tensors.address(one) == address), None)
        if parent is None or parent is tensor:
            # The calls within a custom Function have marked its results already.
            earlier = marks.of(tensor) if op.kind is Kind.ENCLOSING else ()
            marks.put_on_memory(tensor, earlier or gaps)
        else:
            marks.put_on_alias(tensor, gaps, parent)
