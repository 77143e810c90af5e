"""Hooks on the nodes of one pass, which follow values that are not finite down to the leaves.

Such values are common on the way, and a mask or a ReLU further down drops them. So there is an
alarm only when a leaf, a result of `autograd.grad` or the loss itself has them.
"""

from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradwatch.record import watches
from gradwatch.record.calls.entries import maker
from gradwatch.record.nans import forward, gradients, overflows, poles, values
from gradwatch.record.nans.scaling import Scaling
from gradwatch.record.saves import graph
from gradwatch.record.torch import after_node, modes, nodes, tensors
from gradwatch.record.torch.nodes import Gradients, RealNode
from gradwatch.trace import graphs
from gradwatch.trace.model import IncidentKind, Node, RecordedPass
from gradwatch.trace.nans import Family, Hazard, NanIncident, Source

NODES_IN_A_CALL = 16
_ONLY_MOVE_VALUES = frozenset(
    f"{stem}Backward0"
    for stems in (
        "T Transpose Permute View UnsafeView ReshapeAlias Alias AsStrided Squeeze Unsqueeze",
        "Clone Select Slice Cat Stack Split SplitWithSizes Unbind Neg Sum Mean",
    )
    for stem in stems.split()
) | {"AccumulateGrad"}
_ONLY_SUM = frozenset(("AddBackward0", "SubBackward0", "ExpandBackward0"))
"""Over what was broadcast. That is worth a look only in float16, which ends at 65,504."""
_SINGULAR = (Hazard.ZERO, Hazard.NEGATIVE, Hazard.EDGE)


class _Origin(NamedTuple):
    real: RealNode
    source: Source
    is_harmless: bool = False
    """Its values reach no leaf, though those of an overflow may go the same way."""

    def source_for(self, spoiled: dict[RealNode, Tensor]) -> Source:
        if self.is_harmless and all(type(real) is nodes.AccumulateGrad for real in spoiled):
            return Source(None, False, Family.OTHER, None, is_nan=False, beside_pole=True)
        return self.source


class Found(NamedTuple):
    real: RealNode
    source: Source
    spoiled: dict[RealNode, Tensor]
    """Each leaf's gradient, or else the loss under None."""


class NanCheck:
    """It holds real nodes, and so lasts no longer than its pass."""

    def __init__(
        self, roots: list[RealNode], given: list[Tensor], outer: "NanCheck | None"
    ) -> None:
        self._outer = outer
        self._origins: list[_Origin] = []
        self._reached: dict[RealNode, list[_Origin]] = {}
        reals = [*graph.under(roots)]
        self._leaves = [real for real in reals if type(real) is nodes.AccumulateGrad]
        self._finite_leaves = [real for real in self._leaves if _has_finite_gradient(real)]
        self._can_run_aside = values.can_be_read()
        hooked = filter(_is_hooked, reals)
        self._handles = [after_node.register(real, self._after_node) for real in hooked]
        self._scaling: Scaling = Scaling(
            reals, given, self._handles, outer._scaling if outer else None
        )
        self._handed: dict[RealNode, Gradients] = {}
        for real in filter(_may_clear_its_gradient, self._finite_leaves):
            self._handles.append(real.register_prehook(partial(self._before_leaf, real)))

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _before_leaf(self, leaf: RealNode, given: Gradients) -> None:
        """A hook that steps is there to free gradients early, so only a spoiled one is kept."""
        if leaf in self._reached and watches.safely(values.is_finite, leaf.variable):
            self._handed[leaf] = given

    def _after_node(self, made: Gradients, given: Gradients) -> None:
        try:
            if modes.is_transforming():
                made, given = _unwrapped(made), _unwrapped(given)
            with modes.no_function_modes():
                for index, gradient in enumerate(() if modes.dispatch_mode_count() else made):
                    if gradient is not None and not values.is_finite(gradient):
                        with modes.no_transforms():
                            self._follow(nodes.running_node(), index, gradient, given)
        except Exception as error:
            watches.fault(error)

    def _follow(self, real: RealNode, index: int, gradient: Tensor, given: Gradients) -> None:
        arrived = not all(values.is_finite(one) for one in given if one is not None)
        origins = self._reached.get(real) if arrived else None
        if not origins:
            source = _describe(real, gradient, given, arrived)
            is_incurable = (source.in_forward or source.at_pole) and not arrived
            is_harmless = is_incurable and self._can_run_aside and poles.are_harmless(real, given)
            origins = [_Origin(real, source, is_harmless)]
            self._origins += origins
        pending, seen = [real.next_functions[index][0]], {None}
        for below in pending:
            if below not in seen:
                seen.add(below)
                known = self._reached.setdefault(below, [])
                known += [origin for origin in origins if origin not in known]
                if not _is_hooked(below):
                    pending += [source for source, _ in below.next_functions]

    def find(self, arguments: dict[str, Any], results: Any) -> list[Found]:
        """The origins that spoiled a gradient which the pass hands out, or else the loss."""
        weights = [real.variable for real in self._leaves]
        handed_out = results or [one.grad for one in weights]
        gradients.note_pass(weights, tensors.among(handed_out))
        if arguments.get("accumulate_grad", True) and not arguments.get("inputs"):
            self._look_at_leaves()
        spoiled: dict[_Origin, dict[RealNode, Tensor]] = {origin: {} for origin in self._origins}
        for real, gradient in self._spoiled(arguments, results).items():
            for origin in self._reached[real]:
                spoiled[origin][real] = gradient
        every = (Found(one.real, one.source_for(own), own) for one, own in spoiled.items() if own)
        if found := [one for one in every if not self._is_expected(one.source)]:
            return sorted(found, key=lambda one: one.source.beside_pole)
        if self._outer:
            return []
        for loss in tensors.among(arguments["outputs"]):
            source = forward.source_of(loss, with_masks=loss.numel() == 1)
            if source and not self._is_expected(source):
                return [Found(None, source, {None: loss})]
        overflows.note(gradient for own in spoiled.values() for gradient in own.values())
        return []

    def _look_at_leaves(self) -> None:
        """No node shows what a hook returns, or the engine's own sum of a leaf's gradients."""
        for real in self._finite_leaves:
            if not (real in self._reached or _has_finite_gradient(real) or self._scaling.is_on):
                is_nan = values.has_nan(grad := real.variable.grad)
                family = Family.SUM if grad.dtype is torch.float16 and not is_nan else Family.OTHER
                source = Source(None, False, family, None, is_nan, arrived=True)
                self._reached[real] = [_Origin(real, source)]
                self._origins += self._reached[real]

    def _spoiled(self, arguments: dict[str, Any], results: Any) -> dict[RealNode, Tensor]:
        leaves = [real for real in self._reached if type(real) is nodes.AccumulateGrad]
        if arguments.get("accumulate_grad", True):
            got = {real: self._gradient_of(real) for real in leaves}
        else:
            by_leaf = {tensors.identity(real.variable): real for real in leaves}
            ends = (
                nodes.of(end) or by_leaf.get(tensors.identity(end))
                if isinstance(end, Tensor)
                else end.node
                for end in arguments["inputs"]
            )
            pairs = zip(ends, _unwrapped(results), strict=True)
            got = {real: one for real, one in pairs if real in self._reached}
        return {
            real: one for real, one in got.items() if one is not None and not values.is_finite(one)
        }

    def _gradient_of(self, leaf: RealNode) -> Any:
        """A hook may have mended it, or else have stepped with it and cleared it."""
        has_stepped = leaf in self._handed and not values.is_finite(leaf.variable)
        return self._handed[leaf][0] if has_stepped else leaf.variable.grad

    def _is_expected(self, source: Source) -> bool:
        """A GradScaler raises its scale until gradients overflow. No scale cures a pole."""
        if source.arrived and self._outer:
            return True  # the enclosing pass knows where it came from
        if source.in_forward and source.call and overflows.is_by_scaler(source.call):
            return not source.is_nan  # the scaled loss itself
        is_own_overflow = not (source.in_forward or source.at_pole)
        return (is_own_overflow or overflows.excuse(source)) and self._scaling.may_overflow


def _may_clear_its_gradient(leaf: RealNode) -> bool:
    return tensors.has_hooks_after_gradient(leaf.variable)


def _has_finite_gradient(leaf: RealNode) -> bool:
    """A sharded one counts as finite, since its sum may wait for the other ranks."""
    grad = leaf.variable.grad
    return (
        grad is None
        or tensors.is_wrapper(grad)
        or not values.can_be_read()
        or values.is_finite(grad)
    )


def incident(found: list[Found], backward: RecordedPass) -> NanIncident:
    """For the first origin. Call it once the pass's graph has been recorded."""
    source, node = _source_of(found[0]), graph.record_of(found[0].real)
    # One forward call's values may come into the pass at several nodes.
    alike = (one.spoiled for one in found if _source_of(one) is source)
    spoiled = {real: tensor for one in alike for real, tensor in one.items()}
    pass_number = max(recording.passes for recording in watches.audience())
    if source.in_forward:
        node = _where_they_enter(source, graphs.reachable(backward.roots), node)
    elif node:
        source.call = backward.run.call if node.leaf else node.call
    leaves = [leaf for real in spoiled if (leaf := graph.record_of(real))]
    return NanIncident(
        IncidentKind.NAN,
        node,
        backward=backward,
        source=source,
        leaves=leaves,
        ends_as_nan=any(map(values.has_nan, spoiled.values())),
        pass_number=pass_number,
    )


def _source_of(found: Found) -> Source:
    source, node = found.source, graph.record_of(found.real)
    if node and node.call and not (source.in_forward or source.arrived or source.beside_pole):
        return forward.sources.get(node.call, source)  # only a call's last node names it
    return source


def _where_they_enter(source: Source, graph: list[Node], met: Node | None) -> Node | None:
    """The node of the call that made them, or else that of the first call to take them in."""
    own = next((one for one in graph if one.call is source.call), None)
    if own or source.in_update:
        return own
    users = (one for one in graph if one.call and forward.sources.get(one.call) is source)
    return min(users, key=lambda one: (not one.is_result, one.serial), default=met)


def _unwrapped(gradients: Gradients) -> Gradients:
    """Under `torch.func`, their values lie in other tensors."""
    return tuple(one if one is None else tensors.unwrap(one) for one in gradients)


def _is_hooked(real: RealNode) -> bool:
    if (name := type(real).__name__) in _ONLY_SUM:
        return nodes.result_form(real)[1] is torch.float16
    return name not in _ONLY_MOVE_VALUES


def _describe(real: RealNode, gradient: Tensor, given: Gradients, arrived: bool) -> Source:
    entry = maker(real.metadata)
    if entry and not arrived and (source := forward.sources.get(entry.call)):
        return source
    family, is_nan = values.family_of(real.name()), values.has_nan(gradient)
    if arrived:
        return Source(None, False, family, None, is_nan, arrived)
    if real.name() in _ONLY_SUM:
        return Source(None, False, Family.SUM, None, is_nan)
    can_peek = nodes.PEEKS_AT_SAVED or (entry and not entry.hooked)
    objects = nodes.saved_objects(real) if can_peek else ()
    saved = {slot: tensors.unwrap(one) for slot, one in objects if isinstance(one, Tensor)}
    may_have_saved_nan = not can_peek or any(map(values.has_nan, saved.values()))
    result = saved.pop("result", None)
    operands = [saved[slot] for slot in sorted(saved, key=lambda slot: slot != "self")]
    if earlier := next(filter(None, map(forward.source_of, operands)), None):
        return earlier
    if may_have_saved_nan and (earlier := _source_of_inputs(real)):
        return earlier
    if operand := values.blame(family, operands, gradient, result):
        at_pole = operand.hazard in _SINGULAR
        family = values.or_overflow(family, operands, gradient, operand)
    else:
        at_pole = values.is_at_pole(family, tensors.among(given), gradient)
    return Source(None, False, family, operand, is_nan, at_pole=at_pole)


def _source_of_inputs(real: RealNode) -> Source | None:
    """A loss that ignores the spoiled rows is finite, and saves NaN in a tensor of its own."""
    pending = [real]
    for node in islice(pending, NODES_IN_A_CALL):
        entry = maker(node.metadata)
        if entry and (source := forward.sources.get(entry.call)) and source.is_nan:
            return source
        if node is real or entry is None or not _is_hooked(node):
            pending += [one for one, _ in node.next_functions if one and one not in pending]
    return None
