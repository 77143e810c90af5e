"""Emptying a running sum, or a list of terms, for each step."""

import ast

from gradwatch.diagnose.evidence.turns import Holder, Turn
from gradwatch.diagnose.source import flow
from gradwatch.diagnose.source.patch import Patch, require
from gradwatch.trace.variables import Container


def restart(patch: Patch, turn: Turn, pile: Holder) -> None:
    tree, running = turn.activation.tree, turn.activation.running
    if isinstance(pile.value, Container):
        # Lists that are filled side by side, as with rewards and log-probabilities, stay in step.
        read = {path for s in turn.activation.feeding(running) for path in s.access.reads}
        grown = (p for p in sorted(turn.access.changes) if turn.is_grown(p) and p != pile.path)
        length = pile.value.length
        beside = [
            path
            for path in grown
            if getattr(turn.activation.bindings.at(path), "length", None) == length
            and any(flow.is_within(one, [path]) for one in read)
        ]
        lines = [f"{''.join(path)}.clear()" for path in (pile.path, *beside)]
    else:
        lines = [f"{pile.text} = 0"]
    first = turn.changing(pile.path)[0]
    if turn.loop and turn.turning.node in turn.loop.body and first.index < turn.turning.index:
        start = next(node for node in turn.loop.body if first.is_inside(node))
        original = next(turn.before(pile.path), None)
        if len(lines) == 1 and original and original.access.binds == {pile.path}:
            lines = Patch().take_lines(original.tree, original.node)
            if original.tree is tree and original.node in tree.block(turn.loop):
                between = turn.activation.between(original, turn.statements[0])
                if not any(flow.overlap([pile.path], s.access.reads) for s in between):
                    patch.remove(tree, [original.node])
        patch.insert_before(tree, start, lines)
    else:
        block = tree.block(turn.end([]))
        is_returning = isinstance(block[-1], ast.Return | ast.Continue | ast.Break)
        require(not (is_returning and flow.overlap([pile.path], _reads(turn, block[-1]))))
        patch.insert_after(tree, block[-2 if is_returning else -1], lines)


def _reads(turn: Turn, node: ast.stmt) -> set[flow.Path]:
    return turn.activation.bindings.access(node).reads
