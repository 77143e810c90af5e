"""The forward calls whose results are not finite. That is no alarm until backward comes to them."""

from dataclasses import replace
from itertools import filterfalse
from typing import Any, NamedTuple

from torch import Tensor

from gradwatch.record import watches
from gradwatch.record.calls import storages
from gradwatch.record.nans import gradients, overflows, values
from gradwatch.record.torch import modes, ops, tensors
from gradwatch.record.torch.ops import Op
from gradwatch.trace.model import Call, IncidentKind
from gradwatch.trace.nans import Family, Hazard, Operand, Source

MOST_CALLS = 4096

is_on = False
"""A watch asks for `--nan`, and has found none yet. All that follows the first is its result."""
sources: dict[Call, Source] = {}
"""For each recent call with such a result, where those values began."""


def review() -> None:
    global is_on
    is_on = any(
        recording.options.nan
        and all(kind is not IncidentKind.NAN for kind, _ in recording.incidents)
        for recording in watches.running
    )
    if not is_on:
        sources.clear()
        gradients.forget()
        overflows.end_round()


class _Output(NamedTuple):
    tensor: Tensor
    was_finite: bool = True
    had_nan: bool = False
    is_written: bool = False


def before_write(op: Op, args: Any, kwargs: dict[str, Any]) -> list[_Output]:
    """Afterwards there is no telling a mask's infinities from those of an overflow."""
    if modes.dispatch_mode_count():
        return []
    with modes.no_function_modes(), modes.no_transforms():
        targets = map(tensors.stored_values, ops.expected_targets(op, args, kwargs))
        return [*map(_as_it_is, filter(tensors.is_continuous, targets))]


def _as_it_is(target: Tensor) -> _Output:
    is_finite = values.is_finite(target)
    return _Output(target, is_finite, not is_finite and values.has_nan(target), is_written=True)


def note(
    call: Call, given: tuple[Any, ...], operands: list[Tensor], result: Any, targets: list[_Output]
) -> None:
    overflows.note_call(call)
    if "empty" in call.op or modes.dispatch_mode_count():
        return
    made = [result] if isinstance(result, Tensor) else tensors.among((result,))
    with modes.no_transforms():
        made = [*filter(tensors.is_continuous, map(tensors.stored_values, made))]
        new = [_Output(one) for one in made if tensors.address(one) not in call.arguments]
        if is_on_gradients := gradients.are_worked_on(call, operands, made):
            gradients.note(one.tensor for one in new)
        for output in (*new, *targets):
            if not values.is_finite(output.tensor):
                written = {tensors.identity(one.tensor) for one in targets}
                stored = map(tensors.stored_values, operands)
                read = [one for one in stored if tensors.identity(one) not in written]
                _note_spoiled(call, given, read, output, is_on_gradients)


def finite_among(weights: list[Tensor]) -> list[Tensor]:
    """Without sharded ones, whose sum may wait for the other ranks."""
    whole = filterfalse(tensors.is_wrapper, weights if values.can_be_read() else ())
    return [*filter(values.is_finite, whole)]


def note_step(step: Call, finite_before: list[Tensor]) -> None:
    for weight in filterfalse(values.is_finite, finite_before):
        grad = weight.grad
        source = source_of(weight) or (None if grad is None else source_of(grad))
        family = Family.STEP if grad is None or values.is_finite(grad) else Family.UNSKIPPED
        if source is None or (source.family, family) == (Family.SCALED, Family.UNSKIPPED):
            source = Source(step, True, family, None, values.has_nan(weight))
        storages.of(weight).nan_source = replace(source, in_update=True)


def source_of(tensor: Tensor, with_masks: bool = False) -> Source | None:
    """The infinities of a mask are meant, and matter only if the loss itself has them."""
    storage = storages.known.get(tensors.address(tensor := tensors.stored_values(tensor)))
    source = storage.nan_source if storage else None
    is_wanted = source and (with_masks or source.family is not Family.MASKED)
    return source if is_wanted and not values.is_finite(tensor) else None


def _note_spoiled(
    call: Call, given: tuple[Any, ...], read: list[Tensor], output: _Output, is_on_gradients: bool
) -> None:
    result, is_nan = output.tensor, values.has_nan(output.tensor)
    source = _inherited(call, read, output, is_nan)
    if source and _may_be_meant(source) and not output.is_written:
        source = _own_source(call, given, read, result) or source
    if source is None and (overflow_round := overflows.round_of(read)):
        source = Source(call, True, Family.SCALED, None, is_nan, overflow_round=overflow_round)
    if source is None:
        if output.had_nan or not (is_nan or output.was_finite):
            return  # the write found them there
        family = values.family_of_nan(call.op, read) if is_nan else values.family_of(call.op)
        # In place, the values that did it are gone, unless they are a divisor's.
        are_gone = output.is_written and call.op.endswith("_") and family is not Family.DIVISION
        blamed = values.blame(Family.OTHER if are_gone else family, read, result)
        operand = values.blame_number(call.op, given, blamed)
        if is_nan and not (read or operand or output.is_written):
            operand = Operand(Hazard.NAN, is_number=True)  # as in a list for `torch.tensor`
        if not is_nan and operand and operand.hazard is Hazard.INFINITE:
            storages.of(result).nan_source = _mask_source(call, read, result, operand)
            return
        family = values.or_overflow(family, read, result, operand)
        source = Source(call, True, family, operand, is_nan)
    if is_on_gradients and source.call is call:
        source.after_backward = True
    if output.is_written and _is_weight(result):
        source = replace(source, in_update=True)
    if source.overflow_round and call.statistics:
        source = replace(source, overflow_round=0)  # a skipped step does not restore those
    storages.of(result).nan_source = sources[call] = source
    if len(sources) > MOST_CALLS:
        del sources[next(iter(sources))]


def _is_weight(tensor: Tensor) -> bool:
    """Also by way of `.data`."""
    memory = storages.of(tensor).memory
    return tensors.is_parameter(tensor) or bool(memory and memory.parameter)


def _may_be_meant(source: Source) -> bool:
    """The logarithm of 0 may be a mask, and NaN in the data may mark what is missing."""
    return source.was_given or (source.family is Family.LOG and not source.is_nan)


def _own_source(
    call: Call, given: tuple[Any, ...], read: list[Tensor], result: Tensor
) -> Source | None:
    """If it spoiled entries that were finite."""
    if (spoiled := values.spoiled_anew(call.op, read, result)) is None:
        return None
    family = values.family_of(call.op)
    blamed = values.blame(family, read, result, among_finite=True)
    operand = values.blame_number(call.op, given, blamed)
    return Source(call, True, family, operand, values.has_nan(spoiled))


def _inherited(call: Call, read: list[Tensor], output: _Output, is_nan: bool) -> Source | None:
    # A result that is not written may be known already, if it comes from a custom Function.
    earlier = read if output.is_written and output.was_finite else [*read, output.tensor]
    source = max(filter(None, map(source_of, earlier)), key=lambda one: one.is_nan, default=None)
    if source and is_nan and not source.is_nan:
        unexplained = (one for one in read if not source_of(one))
        zeros = source.operand if source.family is Family.LOG else None
        if values.is_masked_more(call.op, read, zeros) or any(map(values.has_nan, unexplained)):
            return None
    return source


def _mask_source(call: Call, read: list[Tensor], result: Tensor, given: Operand) -> Source | None:
    """The call that first took masked entries into a sum or a choice, such as a loss."""
    earlier = next(filter(None, (source_of(one, with_masks=True) for one in read)), None)
    is_reduced = result.requires_grad and result.numel() < max(given.size, 2)
    return earlier or (Source(call, True, Family.MASKED, given, False) if is_reduced else None)
