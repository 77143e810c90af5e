"""Finding the mentions of a tensor to detach, and the expression that does it."""

import ast
from collections.abc import Collection, Iterable, Iterator

from gradwatch.diagnose.evidence.activations import Activation, Statement
from gradwatch.diagnose.source import edits, flow
from gradwatch.diagnose.source.patch import Patch, known, only, require
from gradwatch.trace.model import Node
from gradwatch.trace.variables import Constant, Container, TensorValue, Value

_NO_GRAPH = {"shape", "size", "dim", "device", "dtype", "detach", "item", "data", "tolist"}


def mentions(statement: Statement, nodes: Collection[Node]) -> Iterator[tuple[ast.expr, Node]]:
    """Where the statement uses a tensor that one of these nodes made."""
    for reference, value in statement.references():
        parent = statement.tree.parents[reference]
        is_used = getattr(parent, "attr", None) not in _NO_GRAPH
        if isinstance(value, TensorValue) and value.node and value.node in nodes and is_used:
            yield reference, value.node


def detach(patch: Patch, statement: Statement, references: Iterable[ast.expr]) -> Patch:
    return edits.call_method(patch, statement.tree, references, "detach")


def holder(activation: Activation, node: Node) -> str:
    """The variable that the failing backward got this node's result from."""
    reads = {path for s in activation.feeding_running for path in s.access.reads}
    found = (
        path
        for path, value in activation.bindings.everything()
        if isinstance(value, TensorValue) and value.node is node and not path[-1].startswith("[")
    )
    return "".join(known(next((path for path in found if flow.overlap(reads, [path])), None)))


def detached(text: str, value: Value | None, depth: int = 0, *, torch: str | None = None) -> str:
    """An expression for a tensor, or a collection of them, without their graphs.

    With a name for `torch`, some items may still be None or a number.
    """
    if isinstance(value, TensorValue):
        return f"{text}.detach()"
    if not isinstance(value, Container) or depth > 1:
        return known(None)
    item = ("part", "t")[depth]
    filled = [one for one in value.items.values() if not (torch and isinstance(one, Constant))]
    form = only([*{detached(item, inner, depth + 1) for inner in filled}])
    if torch:
        test = f"{torch}.is_tensor({item})" if isinstance(filled[0], TensorValue) else item
        form = f"{form} if {test} else {item}"
    if value.kind is dict and not value.is_subclass:
        return f"{{key: {form} for key, {item} in {text}.items()}}"
    parts = f"{form} for {item} in {text}"
    if value.kind is tuple:
        return f"type({text})(*({parts}))" if value.is_subclass else f"tuple({parts})"
    require(not value.is_subclass)
    return f"[{parts}]" if value.kind is list else f"type({text})(({parts}), {text}.maxlen)"
