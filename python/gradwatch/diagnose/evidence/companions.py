"""What piles up beside the terms of a loss, and has to start afresh with them."""

import ast

from gradwatch.diagnose.evidence.piles import has_items
from gradwatch.diagnose.evidence.rounds import Holder
from gradwatch.diagnose.evidence.turns import Turn
from gradwatch.diagnose.evidence.values import descendants, weights_of
from gradwatch.diagnose.source import flow
from gradwatch.diagnose.source.flow import Path
from gradwatch.diagnose.source.patch import require
from gradwatch.diagnose.source.syntax import called_name, last_name
from gradwatch.trace import graphs
from gradwatch.trace.variables import Constant, Container, TensorValue, Value

_JOINING = ("cat", "concat", "concatenate")
_REDUCING = ("sum", "mean", "std", "median", "max", "min")


def companions(turn: Turn, pile: Holder) -> list[Path]:
    """Rewards beside a list, or a count beside a sum. A schedule or a model is neither."""
    held = {holder.path for holder in turn.holders}
    kept = (p for p in sorted(turn.access.changes - held) if _outlives_turn(turn, p))
    is_beside = _grows_with if has_items(turn, pile) else _counts
    return [path for path in kept if is_beside(turn, pile, path)]


def _outlives_turn(turn: Turn, path: Path) -> bool:
    is_kept = path in turn.access.reads or turn.is_grown(path)
    return is_kept and not turn.is_one_of_several(path[0])


def _grows_with(turn: Turn, pile: Holder, path: Path) -> bool:
    value, length = turn.activation.bindings.at(path), _length(pile.value) or 0
    feeding = turn.activation.feeding_running
    readers = [s for s in feeding if any(flow.is_within(r, [path]) for r in s.access.reads)]
    has_weights = any(weights_of(part) for _, part in descendants([(path, value)]))
    if has_weights or not readers or isinstance(value, Constant):
        return False
    if isinstance(value, TensorValue) and not is_joined(turn, path):
        return False
    if _length(value) not in (None, length):
        return False
    # With one item from each of the two steps, it may as well be a history for a baseline.
    calls = (call for statement in readers for _, call in statement.calls())
    reductions = (call for call in calls if called_name(call) in _REDUCING and call.args)
    require(
        length > 2 or flow.name_of(path) not in {last_name(call.args[0]) for call in reductions}
    )
    return True


def _length(value: Value | None) -> int | None:
    if isinstance(value, TensorValue):
        return next(iter(value.shape), 0)
    return value.length if isinstance(value, Container) else None


def is_joined(turn: Turn, path: Path) -> bool:
    """It is a tensor that the turn makes longer with `cat`."""
    calls = (call for statement in turn.changing(path) for _, call in statement.calls())
    joined = (part for call in calls if called_name(call) in _JOINING for part in ast.walk(call))
    is_tensor = isinstance(turn.activation.bindings.at(path), TensorValue)
    return is_tensor and flow.name_of(path) in map(last_name, joined)


def _counts(turn: Turn, pile: Holder, path: Path) -> bool:
    """The sum is divided by this number, or by one of these."""
    value = turn.activation.bindings.at(path)
    items = [*value.items.values()] if isinstance(value, Container) else [value]
    numbers = [item.value for item in items if isinstance(item, Constant)]
    if not (len(numbers) == len(items) > 0 and flow.name_of(path) in _divisors(turn, pile)):
        return False
    require(all(isinstance(n, int | float) and n % 1 == 0 for n in numbers))  # not a temperature
    return True


def _divisors(turn: Turn, pile: Holder) -> set[str]:
    """The names that go into what the sum is divided by, in whichever function that is."""
    story, found = turn.story, set[str]()
    for node in story.leading_to(pile.carriers) - set(graphs.reachable(pile.carriers)):
        _, made = story.syntax.of(node.call) or (None, None)
        for part in ast.walk(made) if made and not _adds(made) else ():
            match part:
                case ast.BinOp(_, ast.Div(), divisor) | ast.AugAssign(_, ast.Div(), divisor):
                    found.update(map(last_name, ast.walk(divisor)))
    for statement in reversed(turn.activation.feeding_running):
        if found & set(map(flow.name_of, statement.access.binds)):
            found.update(map(flow.name_of, statement.access.reads))
    return found


def _adds(node: ast.AST) -> bool:
    return isinstance(getattr(node, "op", None), ast.Add | ast.Sub)
