"""Recording one call into PyTorch: what it wrote, and what it made.

Every call takes this path, and for most that means a stack, a few addresses and a log entry. It
takes no lock and calls few functions, since on a small model each of those shows in the time.
"""

from collections.abc import Callable
from types import FrameType
from typing import Any

from torch import Tensor

from gradwatch.record import watches
from gradwatch.record.calls import log, stacks, storages
from gradwatch.record.calls.entries import Entry
from gradwatch.record.calls.storages import known
from gradwatch.record.cuts import calls, following
from gradwatch.record.intercept import checkpoints
from gradwatch.record.intercept.close_look import CloseLook
from gradwatch.record.intercept.enclosed_call import EnclosedCall
from gradwatch.record.intercept.unheld_write import UnheldWrite
from gradwatch.record.nans import forward
from gradwatch.record.passes import running
from gradwatch.record.saves import attention, live, readers
from gradwatch.record.torch import modes, nodes, ops, tensors
from gradwatch.record.torch.ops import Kind, Op
from gradwatch.trace.model import Call, blank

_PLAIN = Kind.PLAIN


def observe(
    op: Op,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    caller: FrameType | None,
) -> Any:
    """Make the call, and record it."""
    look: CloseLook | None = None
    within = packer = targets = None
    try:
        call = stacks.capture(op.name, caller)
        operands, addresses, call.arguments = tensors.survey(args, kwargs)
        if op.is_method:
            call.is_method = True
        elif op.lists_operands:
            call.arguments = (0, *addresses)
        hooks = modes.active_saved_hooks(False)
        may_write = op.kind is not _PLAIN or (kwargs and ops.may_write(kwargs))
        if may_write and forward.is_on:
            targets = forward.before_write(op, args, kwargs)
        # Each is read once, since another thread may change it.
        is_eager = attention.is_eager
        if hooks or checkpoints.reentrant or running.under_way:
            with watches.lock, modes.no_function_modes():
                within = EnclosedCall(call, operands, addresses, hooks, is_eager)
                if within.is_routine and not may_write:
                    packer = within.begin(op, args, kwargs, None)
                else:
                    look = CloseLook(op, call, args, operands, within)
                    packer = look.prepare(kwargs, bool(may_write))
        elif (polls := (is_eager or live.exposed) and attention.is_poll_due()) or may_write:
            with watches.lock, modes.no_function_modes():
                if not (polls or is_eager):
                    look = UnheldWrite.of(op, call, args, kwargs, operands)
                if not look:
                    look = CloseLook(op, call, args, operands, None)
                    packer = look.prepare(kwargs, bool(may_write))
    except Exception as error:
        watches.fault(error)
        return function(*args, **kwargs)

    first_node = nodes.next_sequence_number()
    try:
        if packer is None:
            result = function(*args, **kwargs)
        else:
            try:
                modes.push_saved_hooks(packer, packer.unpack)
                result = function(*args, **kwargs)
            finally:
                modes.pop_saved_hooks()
    except Exception as error:
        watches.safely((look or CloseLook(op, call, args, operands, within)).fail, error)
        raise
    end = nodes.next_sequence_number()

    try:
        with modes.no_function_modes():
            entry = None
            if end != first_node:
                entry = blank(Entry)
                entry.call, entry.first, entry.end = call, first_node, end
                if hooks:
                    entry.hooked = True
                if packer:
                    entry.saves = packer.saves
            if look:
                with watches.lock:
                    look.record_writes(entry)
            if live.touched and not call.in_backward:
                readers.note(call, operands, addresses)
            if entry:
                fresh = _note_results(call, result, operands, addresses, not is_eager)
                roots = log.here.log.add_results(entry, fresh + look.written if look else fresh)
                cannot_wait = not is_eager and log.mark_used(entry, operands, addresses)
                if op.takes_index and len(operands) > 1 and type(args[1]) is tuple:
                    call.listed = tensors.addresses(args[1])
                if op.takes_index and ops.has_array(args[1]):
                    cannot_wait = True
                elif roots and type(roots[0]).__name__ == nodes.UNBOUND:
                    cannot_wait = True  # only the call's own tensors tell what it saved
            else:
                roots, cannot_wait = [], False
                fresh = _note_results(call, result, operands, addresses, False)
                if not modes.is_grad_enabled():
                    call.gradients_off = True
                elif op.may_cut:
                    following.begin_at_new_cut(call, operands)
            if following.is_on:
                calls.note(op, call, args, kwargs, operands, result, end != first_node)
            if forward.is_on:
                forward.note(call, (*args, *kwargs.values()), operands, result, targets or [])
            if look or cannot_wait or (is_eager and entry):
                with watches.lock:
                    look = look or CloseLook(op, call, args, operands, within)
                    look.finish(entry, roots, fresh, cannot_wait, is_eager)
            elif within:
                with watches.lock:
                    within.finish(entry, roots, fresh, [])
    except Exception as error:
        watches.fault(error)
    return result


def _note_results(
    call: Call, result: Any, operands: list[Tensor], addresses: tuple[int, ...], is_logged: bool
) -> list[Tensor]:
    """Note where each new tensor came from, and return those."""
    if type(result) is Tensor:
        call.results = (address := tensors.address(result),)
        if is_logged and not (address in addresses or address in known) and result.requires_grad:
            return [result]  # its node can tell, if it is ever asked
        made = [result]
    else:
        made = tensors.among((result,))
        call.results = tensors.tensor_addresses(made)
    fresh = []
    for tensor, address in zip(made, call.results):  # noqa: B905
        if address not in addresses:
            fresh.append(tensor)
            storage = known.get(address) or storages.track(tensor, address, call)
            storage.claim(call)
            if is_logged:
                storage.used = next(watches.clock)
        elif id(tensor) not in map(id, operands):
            fresh.append(tensor)
            storages.of(parent := operands[addresses.index(address)]).add_alias(
                tensor, parent, call
            )
    return fresh
