"""Emptying a running sum, or a list of terms, for each step."""

import ast
from itertools import groupby

from gradwatch.diagnose.evidence.activations import Statement
from gradwatch.diagnose.evidence.companions import companions, is_joined
from gradwatch.diagnose.evidence.piles import has_items
from gradwatch.diagnose.evidence.rounds import Holder, is_numbered
from gradwatch.diagnose.evidence.turns import Turn
from gradwatch.diagnose.evidence.values import nodes_in
from gradwatch.diagnose.fixes.each_member import for_all_members, for_each
from gradwatch.diagnose.source import flow
from gradwatch.diagnose.source.flow import Path
from gradwatch.diagnose.source.patch import Patch, known, require
from gradwatch.diagnose.source.syntax import names_in, start_of
from gradwatch.trace.variables import Constant, Container, TensorValue

_DEFINITIONS = (ast.FunctionDef, ast.ClassDef)


def is_read_for_a_record(turn: Turn, pile: Holder) -> bool:
    """Code that would meet the emptied sum reads it, other than to add to it."""
    callers = turn.story.callers_of(turn.activation)
    running = (s for one in callers for s in one.statements if not isinstance(s.node, _DEFINITIONS))
    outside = (value for statement in running for _, value in statement.references())
    is_read = _later_readers(turn, pile.path) or any(value is pile.value for value in outside)
    averaging = _averaging(turn, pile)
    # Its newest term would count for less in each step.
    require(not any(one in averaging for one in turn.activation.feeding_running))
    return isinstance(pile.value, TensorValue) and bool(is_read or averaging)


def _index_of(turn: Turn) -> str | None:
    match turn.loop:
        case ast.For(ast.Name(index), ast.Call(ast.Name("range" | "trange"))) | ast.For(
            ast.Tuple([ast.Name(index), _]), ast.Call(ast.Name("enumerate"))
        ):
            return index
    return None


def _averaging(turn: Turn, pile: Holder) -> list[Statement]:
    """Those that divide it by the number of turns so far."""

    def averages(node: ast.AST) -> bool:
        match node:
            case ast.BinOp(total, ast.Div(), divisor) if _index_of(turn) in names_in(divisor):
                return bool(flow.overlap([pile.path], flow.access([total]).reads))
        return False

    return [one for one in turn.statements if any(map(averages, one.walk()))]


def _later_readers(turn: Turn, path: Path) -> list[Statement]:
    activation = turn.activation
    last = (
        turn.statements[-1] if _start(turn, path) else activation.inside(_last_of_block(turn))[-1]
    )
    later = activation.statements[last.index + 1 :]
    return [statement for statement in later if flow.overlap([path], statement.access.reads)]


def _start(turn: Turn, path: Path) -> ast.stmt | None:
    """If each turn takes a step: the first statement of the turn that works out its new value."""
    adding = turn.changing(path)[0]
    readers = (s for s in turn.activation.feeding(adding) if flow.overlap([path], s.access.reads))
    first = next((statement for statement in readers if statement in turn.statements), adding)
    if turn.loop and turn.turning.node in turn.loop.body and adding.index < turn.turning.index:
        return next(node for node in turn.loop.body if first.is_inside(node))
    return None


def _last_of_block(turn: Turn) -> ast.stmt:
    block = turn.activation.tree.block(turn.end([]))
    return block[-2 if isinstance(block[-1], ast.Return | ast.Continue | ast.Break) else -1]


def restart(patch: Patch, turn: Turn, piles: list[Holder]) -> None:
    """Those that are filled side by side start afresh together, with what they share."""
    for start, together in groupby(piles, lambda pile: bool(_start(turn, pile.path))):
        _restart(patch, turn, [*together], is_at_start=start)


def _restart(patch: Patch, turn: Turn, piles: list[Holder], *, is_at_start: bool) -> None:
    tree, own_paths = turn.activation.tree, [pile.path for pile in piles]
    beside = [(pile, companions(turn, pile)) for pile in piles]
    paths = dict.fromkeys([*own_paths, *(path for _, others in beside for path in others)])
    require(not any(_later_readers(turn, path) for path in own_paths))
    by_path: dict[Path, list[str]] = {}
    lists = {p for pile, others in beside if has_items(turn, pile) for p in (pile.path, *others)}
    firsts = filter(None, (_start(turn, path) for path in paths))
    start = min(firsts, key=start_of) if is_at_start else None
    for path in paths:
        original = next(turn.before(path), None)
        if original and original.access.binds <= set(paths):
            filling = turn.activation.between(original, turn.statements[0])
            require(not any(flow.overlap([path], s.access.changes) for s in filling))
            own = Patch().take_lines(original.tree, original.node)
            by_path[path] = [] if own in by_path.values() else own
            if start and _can_move(turn, original, start):
                patch.remove(tree, [original.node])
        elif path in lists:
            by_path[path] = _emptying(turn, path)
        else:
            by_path[path] = _zeroing(turn, path)
    lines = for_all_members(turn, by_path.items())
    if start:
        patch.insert_before(tree, start, lines)
    else:
        patch.insert_after(tree, _last_of_block(turn), lines)


def _emptying(turn: Turn, path: Path) -> list[str]:
    text, bindings = "".join(path), turn.activation.bindings
    if is_joined(turn, path):
        return [f"{text} = {text}.new_empty(0)"]
    require(turn.is_grown(path))
    kind = getattr(bindings.at(path), "kind", None)
    if kind is tuple:
        require(not turn.appended_to(path) and bindings.can_assign(path))
        return [f"{text} = ()"]
    is_dict = kind is dict and not is_numbered(bindings.at(path))
    if not is_dict and all(map(flow.path_of, turn.appended_to(path))):
        return [f"{text}.clear()"]
    lists = f"{text}.values()" if is_dict else text
    return for_each(turn, "collected", lists, lambda inner: [f"{inner}.clear()"])


def _zeroing(turn: Turn, path: Path) -> list[str]:
    text, value = "".join(path), turn.activation.bindings.at(path)
    if not isinstance(value, Container):
        return [f"{text} = 0"]
    others = [item for item in value.items.values() if not nodes_in(item)]
    are_counts = len(others) == len(value.items)
    require(are_counts or all(isinstance(item, Constant) and item.value == 0 for item in others))
    if value.kind is list:
        return [f"{text}[:] = [0] * len({text})"]
    require(value.kind is dict)
    return for_each(turn, "key", text, lambda key: [f"{text}[{key}] = 0"])


def _can_move(turn: Turn, original: Statement, start: ast.stmt) -> bool:
    tree = turn.activation.tree
    between = turn.activation.between(original, turn.activation.statement_at(tree, start))
    is_beside = original.tree is tree and original.node in tree.block(known(turn.loop))
    return is_beside and not any(
        flow.overlap(original.access.binds, s.access.reads) for s in between
    )
