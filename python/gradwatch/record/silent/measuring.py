"""How wrong a node's gradient is: the node is run on the side with the old and the new values."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from gradwatch.record.silent import copies, fingerprints, trial
from gradwatch.record.silent.copies import Copy
from gradwatch.record.torch import modes, nodes, tensors
from gradwatch.record.torch.nodes import Gradients, RealNode
from gradwatch.trace.model import Region

ROUNDING_UNITS = 8
"""Errors up to so many times a dtype's epsilon are rounding. The 16-bit types get one."""
MOST_AMPLIFIED = 0.01
"""In a gradient whose terms nearly cancel, a change to the last bits can show as so much."""
TIMES_THE_JITTER = 4
"""A GPU may add in any order, so an error must stand out from what two equal runs differ by."""
MASKED_FROM = 5e3
"""Entries as large as a mask's -1e4 would hide a change to all the others, in one norm."""


class Changed(NamedTuple):
    """A saved region, with what it held."""

    storage: Any
    region: Region
    copy: Copy


class Measurement(NamedTuple):
    error: float
    is_rounding: bool
    edges: list[int]
    """Those of the node's results that are wrong."""


class _NoTrialError(RuntimeError):
    pass


class _Restore(modes.DispatchMode):
    """Hands every op the old values, and refuses any op that the program could notice."""

    def __init__(self, changed: Sequence[Changed]) -> None:
        super().__init__()
        self._changed = changed
        self._made: set[int] = set()

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        written = tensors.tensor_addresses(modes.written_by(function, args, kwargs))
        if modes.draws_or_communicates(function) or not self._made.issuperset(written):
            raise _NoTrialError
        given = set(tensors.tensor_addresses(tensors.among((*args, *kwargs.values()))))
        args, kwargs = tree_map_only(Tensor, self._old, (args, kwargs))
        given.update(tensors.tensor_addresses(tensors.among((*args, *kwargs.values()))))
        result = function(*args, **kwargs)
        self._made |= set(tensors.tensor_addresses(tensors.among([result]))) - given
        return result

    def _old(self, tensor: Tensor) -> Tensor:
        address, region = tensors.address(tensor), tensors.region(tensor)
        met = [
            one
            for one in self._changed
            if one.storage._cdata == address and fingerprints.overlap(region, one.region)
        ]
        if not met:
            return tensor
        whole = next((one.copy.values for one in met if one.region == region), None)
        return copies.read_like(_patched(region, met) if whole is None else whole, tensor)


def _patched(region: Region, met: list[Changed]) -> Tensor:
    """Another view of that memory, as it would be with the old values in it."""
    regions = [region, *(one.region for one in met)]
    if any(other.dtype is not region.dtype for other in regions):
        raise _NoTrialError
    start = min(other.offset for other in regions)
    length = max(other.offset + fingerprints.extent(other) for other in regions) - start
    span = Region(start, (length,), (1,), region.dtype)
    memory = fingerprints.as_tensor(met[0].storage, span).clone()
    for one in met:
        part = copies.without_repeats(one.region)
        memory.as_strided(part.shape, part.stride, part.offset - start).copy_(one.copy.compact)
    return memory.as_strided(region.shape, region.stride, region.offset - start)


def measure(
    real: RealNode, grads: Gradients, changed: list[Changed]
) -> list[Measurement | None] | None:
    """For each changed save, the node's error, or None if that save has no part in it.

    Call it while the engine is at the node. The answer is None if the trial cannot be made.
    """
    if not all(one.copy.fits(one.storage, one.region) for one in changed):
        return None
    try:
        with torch.no_grad(), modes.no_dispatch_modes():
            grads = trial.finite(grads)
            if not isinstance(real, nodes.CustomNode):
                grads = _clear_of_overflow(grads)

            def run(restored: list[Changed]) -> Gradients:
                is_guarded = restored or isinstance(real, nodes.CustomNode)
                made = trial.run(real, grads, _Restore(restored) if is_guarded else None)
                return nodes.as_passed_on(real, made)

            right, precision = run(changed), [one.region.dtype for one in changed]
            got = run([])
            whole = _compare(got, right, precision)
            jitter = _gaps(run([]), got) if whole else {}
            if jitter:
                whole = _compare(got, right, precision, jitter)
            if whole and whole.error < MOST_AMPLIFIED and all(map(is_only_rounded, changed)):
                return [whole._replace(is_rounding=True)] * len(changed)
            if whole is None or len(changed) == 1:
                return [whole] * len(changed)
            but_one = ([other for other in changed if other is not one] for one in changed)
            alone = [_compare(run(restored), right, precision, jitter) for restored in but_one]
    except Exception:  # a custom backward may raise anything
        return None
    if all(own is None or own.is_rounding for own in alone) and not whole.is_rounding:
        return [whole] * len(changed)
    return [whole if own and not own.is_rounding else own for own in alone]


def are_finite(grads: Gradients) -> bool:
    with modes.unobserved():
        return all(bool(grad.isfinite().all()) for grad in _dense(grads))


def _dense(grads: Gradients) -> list[Tensor]:
    return [grad for grad in grads if grad is not None and grad.layout is torch.strided]


def _clear_of_overflow(grads: Gradients) -> Gradients:
    """GradScaler keeps float16 gradients near their limit. A built-in node is linear in them."""
    halves = [grad for grad in _dense(grads) if grad.dtype is torch.float16 and grad.numel()]
    _, exponent = math.frexp(max((float(grad.abs().max()) for grad in halves), default=0))
    return [grad if grad is None or exponent <= 0 else grad * 0.5**exponent for grad in grads]


def is_only_rounded(one: Changed, is_no_step: bool = False) -> bool:
    """Whether the values themselves moved only by rounding. In 16 bits a whole step can."""
    can_tell = is_no_step or one.region.dtype.itemsize > 2
    if not (can_tell and one.region.dtype.is_floating_point):
        return False
    if not one.copy.fits(one.storage, one.region):
        return False
    if not fingerprints.is_readable(one.storage, one.region):
        return False
    with torch.no_grad(), modes.unobserved():
        now, then = fingerprints.as_tensor(one.storage, one.region), one.copy.values
        is_ordinary = _widened(then).abs() < MASKED_FROM

        def whole_and_unmasked(values: Tensor) -> list[Tensor]:
            return [values, torch.where(is_ordinary, _widened(values), 0).to(values.dtype)]

        found = _compare(whole_and_unmasked(now), whole_and_unmasked(then), [])
    return found is None or found.is_rounding


def _widened(values: Tensor) -> Tensor:
    """PyTorch promotes no 8-bit float."""
    dtype = torch.float16 if values.dtype.itemsize == 1 else values.dtype
    return values.to(torch.promote_types(dtype, torch.float32))


def _compare(
    got: Gradients,
    right: Gradients,
    dtypes: list[torch.dtype],
    jitter: Mapping[int, float] | None = None,
) -> Measurement | None:
    """None if they are equal. In one norm for all, a large gradient would hide a wrong one."""
    errors = _gaps(got, right)
    for edge, gap in (jitter or {}).items():
        if errors.get(edge, math.inf) < min(TIMES_THE_JITTER * gap, MOST_AMPLIFIED):
            del errors[edge]
    if not errors:
        return None
    worst, dtypes = max(errors.values()), dtypes + [one.dtype for one in right if one is not None]
    return Measurement(worst, worst <= max(map(_rounding_of, dtypes)), [*errors])


def _gaps(got: Gradients, right: Gradients) -> dict[int, float]:
    """The relative error at each edge that has one."""
    errors = {}
    for edge, (mine, theirs) in enumerate(zip(got, right, strict=True)):
        if mine is not None and theirs is not None:
            gap, size = _norms(mine, theirs)
            if gap != 0:
                errors[edge] = gap / size if size and math.isfinite(gap) else math.inf
        elif mine is not theirs:
            raise _NoTrialError
    return errors


def _norms(got: Tensor, right: Tensor) -> tuple[float, float]:
    """Of their difference, and of the right one. What is not finite in both is left out."""
    if right.is_sparse:
        return _norm((got - right).coalesce().values()), _norm(right.coalesce().values())
    got, right = _widened(got), _widened(right)
    agree = (got == right) | (got.isnan() & right.isnan())
    return _norm((got - right).masked_fill(agree, 0)), _norm(right.nan_to_num(0, 0, 0))


def _norm(values: Tensor) -> float:
    """Scaled first, since the squares of a vanishing gradient would underflow."""
    largest = float(values.abs().max()) if values.numel() else 0
    if not 0 < largest < math.inf:
        return largest
    return largest * float(torch.linalg.vector_norm(values / largest))


def _rounding_of(dtype: torch.dtype) -> float:
    if not (dtype.is_floating_point or dtype.is_complex):
        return 0
    return float(torch.finfo(dtype).eps) * (ROUNDING_UNITS if dtype.itemsize > 2 else 1)
