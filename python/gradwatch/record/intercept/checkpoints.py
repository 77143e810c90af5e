"""Which checkpoints and custom Functions a call is in: their forward pass, or their repeat."""

import sys
import threading
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any
from weakref import ref

from torch import Tensor

from gradwatch.record import watches
from gradwatch.record.calls import log, stacks
from gradwatch.record.calls.entries import ENTRY
from gradwatch.record.intercept import repeats
from gradwatch.record.passes.running import RunningPass, recent
from gradwatch.record.recomputed.first_run import FirstRun
from gradwatch.record.recomputed.recomputation import Recomputation
from gradwatch.record.recomputed.trail import TRAIL, sketched
from gradwatch.record.saves import graph, saved_early
from gradwatch.record.torch import checkpointing, modes, nodes, tensors
from gradwatch.trace.model import CHECKPOINT_OP, Call, KeptAs

SEEN_LATE = "gradwatch_seen_late"
"""On a custom node that was first seen when its forward had ended."""

reentrant: dict[int, FirstRun] = {}
"""The Function that each thread is in. It has a single node, which carries all that it read."""
PASSES_ON_TRIAL = 16
"""For a Function whose backward shows no call. A critic's passes may not have come to it."""
_first_applied: dict[CodeType | None, int] = {}
_last_ran: dict[CodeType | None, int] = {}
_run_again: set[CodeType | None] = set()
"""The Functions, by the code of their backward, that were seen to run a pass of their own, or to
read again what their forward read from outside."""


def open_trail(
    pack: Callable[..., Any], time: int, run: RunningPass | None
) -> FirstRun | Recomputation | None:
    """That of the non-reentrant checkpoint whose pack hook this is. The hook keeps it."""
    found: FirstRun | Recomputation | None = None
    if checkpointing.is_forward_pack(pack):
        found = vars(pack)[TRAIL] = checkpointing.state_of(pack)[TRAIL] = _open(time)
    elif checkpointing.is_recomputation_pack(pack) and (
        first := checkpointing.state_of(pack).get(TRAIL)
    ):
        found = vars(pack)[TRAIL] = repeat = Recomputation(first, time, builds_graph=False)
        if run:
            repeats.of(run).begun.append(repeat)
    return found


def _open(time: int) -> FirstRun:
    first = FirstRun(time, is_checkpoint=True)
    if found := checkpointing.enclosing_call(sys._getframe(1)):
        first.start = call = stacks.capture(CHECKPOINT_OP, found[0])
        call.time, call.arguments = time - 1, tensors.addresses(found[1])
        first.arguments = set(call.arguments)
        first.note_checked([value for value in found[1] if isinstance(value, Tensor)], call)
    return first


def may_run_again(function: Any) -> bool:
    """Any Function may, until a backward pass has had the chance to show it."""
    if not modes.is_grad_enabled() or threading.get_ident() in reentrant:
        return False
    if checkpointing.is_reentrant_function(function):
        return True
    code = nodes.backward_code_of(function)
    if code is None or code in _run_again:
        return code is not None
    if _first_applied.get(code, 0) < watches.unbroken_since:
        _first_applied[code] = next(watches.clock)
    passes = 1 if _last_ran.get(code, 0) > _first_applied[code] else PASSES_ON_TRIAL
    return len(recent) < passes or recent[-passes].call.time < _first_applied[code]


def following(function: Any, apply: Callable[..., Any]) -> tuple[FirstRun, Callable[..., Any]]:
    """A Function's `apply`, with a trail for the calls of its forward."""
    first = FirstRun(next(watches.clock), checkpointing.is_reentrant_function(function))
    thread = threading.get_ident()

    def run_forward(*args: Any, **kwargs: Any) -> Any:
        first.arguments = set(watches.safely(tensors.addresses, args) or ())
        try:
            reentrant[thread] = first
            return apply(*args, **kwargs)
        finally:
            del reentrant[thread]

    return first, run_forward


def before_write(call: Call, targets: list[Tensor]) -> None:
    if (first := reentrant.get(threading.get_ident())) and not first.is_checkpoint:
        for address in first.arguments.intersection(tensors.tensor_addresses(targets)):
            for identity in saved_early.identities_kept_at(address):
                first.saved_early.setdefault(identity, call)


def attach(first: FirstRun, result: Any) -> None:
    made = (nodes.of(tensor) for tensor in tensors.among([result]))
    real = next((real for real in made if isinstance(real, nodes.CustomNode)), None)
    entry = real.metadata.get(ENTRY) if real else None
    if not (real and entry and entry.call.time > first.started):
        log.end_deferring(first)
        return
    graph.record_call(entry, [real], saves_only=False)
    real.metadata[TRAIL], first.start, entry.rereads = first, entry.call, ref(first.saves)
    if not first.is_checkpoint:
        first.claim_the_dead()
    for identity, write in first.saved_early.items():
        if identity not in map(tensors.identity, tensors.among([result])):  # as `mark_dirty` has it
            watches.note_blind_spot("saved_early", write)
    if watches.options.deep:
        first.returned = sketched([one for one in tensors.among([result]) if one.requires_grad])
    # Only a repeat ends the deferring, so these are left for the pass to release.
    if not (first.is_checkpoint or nodes.custom_backward_code(real) in _run_again):
        first.make_live()


def repeat_in(run: RunningPass, call: Call) -> Recomputation | None:
    """That of the running node, if it is a Function's that is running its forward again."""
    real = nodes.running_node()
    if not isinstance(real, nodes.CustomNode) or (first := real.metadata.get(TRAIL)) is None:
        return None
    _last_ran[nodes.custom_backward_code(real)] = call.time
    # A checkpoint's function may turn gradients off for a part of its work.
    is_in_function = first.is_checkpoint and not checkpointing.is_own_call(call)
    if not (modes.is_grad_enabled() or is_in_function):
        if not first.is_checkpoint and _is_unsaved(first.reread_among(call.arguments), real):
            _run_again.add(nodes.custom_backward_code(real))
            _end_deferring(run, first)
        return None
    within = repeats.of(run)
    if not (within.of_function and within.of_function.first is first):
        within.of_function = Recomputation(first, call.time, builds_graph=True)
        within.begun.append(within.of_function)
    return within.of_function


def _is_unsaved(addresses: set[int], real: nodes.RealNode) -> bool:
    node = graph.record_of(real) if addresses else None
    saves = node.saves if node else ()
    return bool(addresses - {one.address for one in saves if one.kept_as is not KeptAs.REREAD})


def _end_deferring(run: RunningPass, first: FirstRun) -> None:
    if not run.record.retain_graph:
        log.end_deferring(first)


def before_inner_pass(run: RunningPass, inner: RunningPass, outputs: Sequence[Any]) -> None:
    """The running node may have built a graph, which it is about to differentiate."""
    if not isinstance(real := nodes.running_node(), nodes.CustomNode):
        return
    if SEEN_LATE in real.metadata:
        watches.note_blind_spot("bound_apply")
    _run_again.add(nodes.custom_backward_code(real))
    within = repeats.of(run)
    if (repeat := within.of_function) and repeat.first is real.metadata.get(TRAIL):
        if repeat.first.is_checkpoint and not checkpointing.is_own_call(inner.call):
            return  # its function takes a gradient on the way, and has yet to finish
        _end_deferring(run, first := repeat.first)
        inner.leaves_its_graph = first.reads_a_graph and inner.record.frees_all
        repeat.harmful = repeat.harmful or repeat.unread_weight()
        if first.returned and not repeat.harmful:
            ends = sketched(tensors.among(outputs))
            repeat.harmful = repeat.other_path(first.returned, first.ended + 1, ends)
        within.note(repeat)
