"""The forward calls whose results are not finite. That is no alarm until backward comes to them."""

from dataclasses import replace
from itertools import filterfalse
from math import isinf
from typing import Any

from torch import Tensor

from gradwatch.record import watches
from gradwatch.record.calls import followers, storages
from gradwatch.record.calls.followers import Follower
from gradwatch.record.nans import values
from gradwatch.record.torch import modes, ops, tensors
from gradwatch.record.torch.ops import Kind, Op
from gradwatch.trace.model import Call, IncidentKind
from gradwatch.trace.nans import Family, Hazard, Source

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
    followers.ask(Follower.NANS, is_on)
    if not is_on:
        sources.clear()


def note(
    op: Op, call: Call, args: Any, kwargs: dict[str, Any], operands: list[Tensor], result: Any
) -> None:
    if "empty" in op.name or modes.dispatch_mode_count():
        return
    changed = [] if op.kind is Kind.PLAIN and not kwargs else ops.expected_targets(op, args, kwargs)
    made = [result] if isinstance(result, Tensor) else tensors.among((result,))
    with modes.no_transforms():
        made = [*map(tensors.stored_values, made)]
        new = [one for one in made if tensors.address(one) not in call.arguments]
        for tensor in (*new, *map(tensors.stored_values, changed)):
            if (tensor.is_floating_point() or tensor.is_complex()) and not values.is_finite(tensor):
                plain = (*args, *kwargs.values())
                is_meant = any(type(one) is float and isinf(one) for one in plain)
                _note_spoiled(op, call, [*map(tensors.stored_values, operands)], tensor, is_meant)


def finite_among(weights: list[Tensor]) -> list[Tensor]:
    """Without sharded ones, whose sum may wait for the other ranks."""
    whole = filterfalse(tensors.is_wrapper, weights if values.can_be_read() else ())
    return [*filter(values.is_finite, whole)]


def note_step(step: Call, finite_before: list[Tensor]) -> None:
    for weight in filterfalse(values.is_finite, finite_before):
        grad = weight.grad
        source = source_of(weight) or (None if grad is None else source_of(grad))
        if source is None and (grad is None or values.is_finite(grad)):
            source = Source(step, True, Family.STEP, None, values.has_nan(weight))
        storages.of(weight).nan_source = source and replace(source, in_update=True)


def source_of(tensor: Tensor) -> Source | None:
    storage = storages.known.get(tensors.address(tensor := tensors.stored_values(tensor)))
    source = storage.nan_source if storage else None
    return source if source and not values.is_finite(tensor) else None


def _note_spoiled(
    op: Op, call: Call, operands: list[Tensor], result: Tensor, is_meant: bool
) -> None:
    others = [one for one in operands if one is not result]
    is_nan, is_written = values.has_nan(result), len(others) < len(operands)
    # A result may be known already, if it is written or comes from a custom Function.
    known = [source for one in (*others, result) if (source := source_of(one))]
    source = max(known, key=lambda one: one.is_nan, default=None)
    unexplained = (one for one in others if not source_of(one))
    if source is None or (is_nan and not source.is_nan and any(map(values.has_nan, unexplained))):
        family = values.family_of_nan(op.name, others) if is_nan else values.family_of(op.name)
        source = Source(call, True, family, values.blame(family, others), is_nan)
        had_them = source.operand and source.operand.hazard is Hazard.INFINITE
        may_have_had_them = is_written and family is Family.OTHER
        if not is_nan and (is_meant or had_them or may_have_had_them):
            return  # the infinities of a mask
    if is_written and tensors.is_parameter(result):
        source = replace(source, in_update=True)
    storages.of(result).nan_source = sources[call] = source
    if len(sources) > MOST_CALLS:
        del sources[next(iter(sources))]
