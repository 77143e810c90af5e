"""The first call in which a recomputation that failed left the path of its forward pass."""

from collections.abc import Iterator
from difflib import SequenceMatcher

from gradwatch.record.recomputed.matching import place
from gradwatch.record.recomputed.recomputation import Recomputation, other_argument, other_length
from gradwatch.record.recomputed.trail import Form, Invocation
from gradwatch.record.torch.checkpointing import CheckpointError, refused_position
from gradwatch.trace.differences import Difference, Differs
from gradwatch.trace.model import Call

_Pair = tuple[Invocation | None, Invocation | None]


def explain(recomputation: Recomputation, error: BaseException) -> Difference | None:
    """One that changes a shape or the graph comes before one that changes only values."""
    pairs = list(_aligned(recomputation))
    found = (find(*pair) for find in (_in_the_graph, _in_the_values) for pair in pairs)
    if (first := next(filter(None, found), None)) or not isinstance(error, CheckpointError):
        return first
    return _within_a_call(pairs, recomputation.first.packed_by, refused_position(error))


def _within_a_call(
    pairs: list[_Pair], packed_by: list[Call], position: int | None
) -> Difference | None:
    """The calls are alike, so PyTorch took another way inside one, and saved other tensors."""
    both = {first.call: (first, again) for first, again in pairs if first and again}
    if position is not None:
        call = packed_by[position] if position < len(packed_by) else None
    else:  # autocast's cache makes small gaps too
        gaps = {at: abs(a.nodes_made - b.nodes_made) for at, (a, b) in both.items() if b.forms}
        call = max(filter(gaps.get, gaps), key=gaps.__getitem__, default=None)
    return Difference(Differs.ROUTE, call, both[call][1].call) if call in both else None


def _aligned(recomputation: Recomputation) -> Iterator[_Pair]:
    first, again = recomputation.first.invocations, recomputation.invocations
    is_cut_short = recomputation.raised is not None
    places = ([place(one.call) for one in trail] for trail in (first, again))
    matcher = SequenceMatcher(None, next(places), next(places), autojunk=False)
    for tag, start, end, start_again, end_again in matcher.get_opcodes():
        if tag == "equal":
            yield from zip(first[start:end], again[start_again:end_again], strict=True)
            continue
        yield from ((None, one) for one in again[start_again:end_again])
        if not (is_cut_short and end_again == len(again)):
            yield from ((one, None) for one in first[start:end])


def _in_the_graph(first: Invocation | None, again: Invocation | None) -> Difference | None:
    if first is None or again is None:
        only = first or again
        is_of_note = only is not None and (only.has_nodes or only.forms is None)
        return _unpaired(first, again) if is_of_note else None
    for old, new in zip(first.reads, again.reads, strict=False):
        if old and new and old.is_same_memory(new) and old.requires_grad != new.requires_grad:
            then, now = (f"requires_grad={one.requires_grad}" for one in (old, new))
            return Difference(
                Differs.NEEDS_GRAD, first.call, again.call, old.operand, new.operand, then, now
            )
    if any(type(again.plain[name]) is bool for name in again.other_arguments(first)):
        return other_argument(first, again)
    if first.forms and again.forms and first.forms != again.forms:
        then, now = _printed(first.forms), _printed(again.forms)
        form = Difference(Differs.FORM, first.call, again.call, first_text=then, text_again=now)
        return other_length(first, again) or form
    has_other_nodes = again.forms is not None and first.has_nodes != again.has_nodes
    return _in_the_values(first, again) if has_other_nodes else None


def _in_the_values(first: Invocation | None, again: Invocation | None) -> Difference | None:
    if first is None or again is None:
        return None
    for old, new in zip(first.reads, again.reads, strict=False):
        if old and new and not old.is_same_memory(new):
            return Difference(Differs.TENSOR, first.call, again.call, old.operand, new.operand)
    return other_argument(first, again)


def _unpaired(first: Invocation | None, again: Invocation | None) -> Difference:
    kind = Differs.MISSING if first else Differs.EXTRA
    return Difference(kind, first.call if first else None, again.call if again else None)


def _printed(forms: list[Form]) -> str:
    return ", ".join(f"{str(dtype).removeprefix('torch.')} {list(shape)}" for shape, dtype in forms)
