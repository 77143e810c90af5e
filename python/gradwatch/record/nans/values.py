"""Testing tensors for values that are not finite, and for those that lead to them."""

import re
from cmath import isfinite, isnan
from collections.abc import Callable
from functools import reduce
from numbers import Real
from operator import and_
from typing import Any

import torch
from torch import Tensor

from gradwatch.record.calls import storages
from gradwatch.record.torch import modes, tensors
from gradwatch.trace.nans import Family, Hazard, Operand

_FAMILIES = {
    Family.ROOT: "sqrt rsqrt pow",
    Family.LOG: "log log2 log10 xlogy",
    Family.LOG1P: "log1p",
    Family.DIVISION: "div divide truediv rtruediv itruediv rdiv idiv truedivide reciprocal",
    Family.ARC: "acos asin atanh arccos arcsin arctanh erfinv",
    Family.EXP: "exp exp2 expm1 cosh sinh",
    Family.SPREAD: "std stdmean norm linalgvectornorm atan2 hypot",
    Family.SOFTMAX: "softmax logsoftmax logsumexp multiheadattentionforward",
    Family.SPECTRUM: "linalgsvd linalgeig linalgeigh",
    Family.DIVERGENCE: "kldiv",
    Family.CTC: "ctcloss cudnnctcloss",
}
_ENTRY_BY_ENTRY = (Family.ROOT, Family.LOG, Family.DIVISION, Family.ARC, Family.EXP)
_SINGULAR_IN_THE_LAST = (Family.DIVISION, Family.DIVERGENCE, Family.LOG)
"""That is a divisor, a target, or the second factor of `xlogy`."""
_DIVIDE_THE_NUMBER = ("rtruediv", "rdiv")
_PRODUCTS = ("mul", "rmul", "imul", "multiply")
_AVERAGES = (
    *("mean", "std", "stdmean", "var", "varmean"),
    *("mseloss", "l1loss", "smoothl1loss", "crossentropy", "nllloss"),
)
_FAMILY_OF = {name: family for family, names in _FAMILIES.items() for name in names.split()}
_SINGULAR_AT = {
    Family.ROOT: (Hazard.NEGATIVE, Hazard.ZERO),
    Family.LOG: (Hazard.NEGATIVE, Hazard.ZERO),
    Family.DIVISION: (Hazard.ZERO,),
    Family.DIVERGENCE: (Hazard.NEGATIVE,),
    Family.ARC: (Hazard.EDGE,),
    Family.SPREAD: (Hazard.ZERO,),
}
_TESTS: dict[Hazard, Callable[[Tensor], Tensor]] = {
    Hazard.NAN: torch.isnan,
    Hazard.INFINITE: torch.isinf,
    Hazard.ZERO: lambda values: values == 0,
    Hazard.NEGATIVE: lambda values: values < 0,
    Hazard.EDGE: lambda values: values.abs() >= 1,
}


def can_be_read() -> bool:
    """Not under `vmap`, nor where a dispatch mode, such as a FLOP counter, would see it."""
    return not (modes.is_transforming() or modes.dispatch_mode_count())


def is_finite(tensor: Tensor) -> bool:
    """One sum, which is several times faster than a test of each value."""
    if tensors.is_emptied(tensor):
        return True
    try:
        plain = tensor.detach() if tensor.requires_grad else tensor
        return isfinite(plain.sum().item()) or bool(_dense(plain).isfinite().all())
    except (RuntimeError, TypeError):  # it has no values to read, as on the meta device
        return True


def has_nan(tensor: Tensor) -> bool:
    return not is_finite(tensor) and bool(_dense(tensor).isnan().any())


def family_of(name: str) -> Family:
    """For the name of an op or a node."""
    return _FAMILY_OF.get(_stem(name), Family.OTHER)


def family_of_nan(op: str, operands: list[Tensor]) -> Family:
    """For a forward call that made NaN, to which some ops have only one way."""
    if _stem(op) in _PRODUCTS:
        return Family.ZERO_TIMES_INFINITY
    is_too_few = _stem(op) in _AVERAGES and all(map(is_finite, operands))
    return Family.TOO_FEW if is_too_few else family_of(op)


def spoiled_anew(op: str, operands: list[Tensor], result: Tensor) -> Tensor | None:
    """What an op on single entries made of the finite ones, if only some were, and it is not."""
    is_plain = all(map(_has_plain_values, (*operands, result))) and "foreach" not in op
    if family_of(op) not in _ENTRY_BY_ENTRY or not is_plain or all(map(is_finite, operands)):
        return None
    try:
        were_finite = reduce(and_, (one.detach().isfinite() for one in operands))
        made = result.detach().masked_select(were_finite)
    except RuntimeError:  # under `vmap`, their entries need not line up
        return None
    return None if is_finite(made) else made


def is_masked_more(op: str, operands: list[Tensor], zeros: Operand | None) -> bool:
    """It is a softmax, with more of minus infinity than a logarithm of those zeros gave it."""
    if not (zeros and _stem(op) in ("softmax", "logsoftmax") and _has_plain_values(operands[0])):
        return False
    scores = operands[0].detach()
    return int(scores.isneginf().sum()) * zeros.size > zeros.count * scores.numel()


def _stem(name: str) -> str:
    return re.sub(r"_foreach_|_|Backward\d*$", "", name).lower()


def _telling(family: Family, operands: list[Tensor]) -> list[Tensor]:
    """The one at whose values such an op can be singular. A divisor may be a mask."""
    plain = (one for one in operands if _has_plain_values(one, family is Family.DIVISION))
    readable = [one for one in plain if not one.is_complex()]
    return readable[-1:] if family in _SINGULAR_IN_THE_LAST else readable[:1]


def _goes_with(marked: Tensor, made: Tensor, must_be_nan: bool = False) -> bool:
    """Whether one of the marked entries gave a value that is not finite. In doubt, it did."""
    try:
        return bool((marked & (made.isnan() if must_be_nan else ~made.isfinite())).any())
    except RuntimeError:
        return True


def or_overflow(
    family: Family, operands: list[Tensor], made: Tensor, blamed: Operand | None
) -> Family:
    """A power or a quotient is also infinite for values that are merely large."""
    telling = _telling(family, operands) if family in (Family.ROOT, Family.DIVISION) else []
    if not (telling and blamed and blamed.hazard is Hazard.NONE) or has_nan(made):
        return family
    is_small = telling[0].detach().float().abs() < 1
    return family if _goes_with(is_small, made.detach()) else Family.OVERFLOW


def blame(
    family: Family,
    operands: list[Tensor],
    made: Tensor,
    result: Tensor | None = None,
    among_finite: bool = False,
) -> Operand | None:
    """`result` is for a node that saved it, since it may have saved nothing else."""
    numbers = [one for one in operands if _has_plain_values(one)]
    readable = [one for one in numbers if not one.is_complex()]
    telling = _telling(family, operands)
    # A spread is singular where it is zero itself.
    if (
        result is not None
        and _has_plain_values(result)
        and not result.is_complex()
        and (family is Family.SPREAD or not telling)
    ):
        telling = [result]
    numbers = [] if among_finite else numbers
    trials = [
        *((Hazard.NAN, one) for one in numbers),
        *((hazard, one) for hazard in _SINGULAR_AT.get(family, ()) for one in telling),
        *((Hazard.INFINITE, one) for one in numbers),
    ]
    for hazard, tensor in trials:
        marked = _TESTS[hazard](tensor.detach())
        if not (count := int(marked.sum())):
            continue
        is_by_entry = family in _ENTRY_BY_ENTRY and hazard in _SINGULAR_AT.get(family, ())
        if not is_by_entry or _goes_with(marked, made.detach(), hazard is Hazard.NEGATIVE):
            return _describe(hazard, tensor, count, tensor is result)
    if empty := [one for one in readable if not one.numel()]:
        return _describe(Hazard.EMPTY, empty[0], 0, False)
    has_range = readable and telling[0] is not result and family is not Family.TOO_FEW
    return _describe(Hazard.NONE, telling[0], 0, False) if has_range and not among_finite else None


def blame_number(op: str, given: tuple[Any, ...], tensor: Operand | None) -> Operand | None:
    """A plain number among the arguments, or else the tensor that was blamed."""
    if tensor and tensor.hazard is Hazard.NAN:
        return tensor
    divides = family_of(op) is Family.DIVISION and _stem(op) not in _DIVIDE_THE_NUMBER
    for place, number in enumerate(given):
        if isinstance(number, Real) and not isinstance(number, int) and not isfinite(number):
            return Operand(Hazard.NAN if isnan(number) else Hazard.INFINITE, is_number=True)
        if isinstance(number, Real) and divides and place == 1 and number == 0:
            return Operand(Hazard.ZERO, is_number=True)
    return tensor


def is_at_pole(family: Family, given: list[Tensor], made: Tensor) -> bool:
    """For a node whose saved tensors cannot be read: its slope is beyond any loss scale."""
    if family not in _SINGULAR_AT or any(one.dtype is torch.float16 for one in (made, *given)):
        return False
    bound = torch.finfo(made.dtype).max ** 0.5
    return all(_has_plain_values(one) and bool((one.abs() < bound).all()) for one in given)


def _describe(hazard: Hazard, tensor: Tensor, count: int, is_result: bool) -> Operand:
    known = (plain := tensor.detach().real)[~plain.isnan()]
    low, high = map(float, known.aminmax()) if known.numel() else (0.0, 0.0)
    address = tensors.address(tensor)
    memory = storages.memory_of(tensor) if address else None
    return Operand(hazard, address, memory, is_result, count, tensor.numel(), low, high)


def _has_plain_values(tensor: Tensor, may_be_mask: bool = False) -> bool:
    is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_meta)
    is_number = not tensor.is_quantized and (may_be_mask or tensor.dtype is not torch.bool)
    return is_dense and is_number and not tensors.is_wrapper(tensor)


def _dense(tensor: Tensor) -> Tensor:
    return tensors.stored_values(tensor).detach()
