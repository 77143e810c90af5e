"""Learning from the user's variables: their names, and which graphs they still hold."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from torch import Tensor, nn

from gradwatch.record import failure, internals, memories, stacks
from gradwatch.record.graph import newest_node, real_nodes, record_of
from gradwatch.record.ledger import Ledger
from gradwatch.trace.model import Keeping, Verdict

Namespace = Mapping[str, Any]
MOST_ITEMS = 32


def _variables(namespace: Namespace) -> Iterator[tuple[str, Any]]:
    """Tensors and modules, plain variables first. No code of the user's is run to find them."""
    public = [item for item in list(namespace.items()) if not str(item[0]).startswith(("_", "Out"))]
    inner: list[tuple[str, Any]] = []
    for name, value in public:
        if type(value) in (list, tuple):
            inner += [(f"{name}[{index}]", item) for index, item in enumerate(value[:MOST_ITEMS])]
        elif type(value) is dict:
            items = islice(value.copy().items(), MOST_ITEMS) if len(value) < 1000 else ()
            inner += [(f"{name}[{key!r}]", item) for key, item in items if type(key) in (str, int)]
    return (item for item in public + inner if issubclass(type(item[1]), Tensor | nn.Module))


def learn_names(namespace: Namespace) -> None:
    variables = list(_variables(namespace))
    modules = [
        (name, stacks.describe_module(value))
        for name, value in variables
        if isinstance(value, nn.Module)
    ]
    for _, module in modules:
        module.variable = None
    for name, module in sorted(modules, key=lambda item: item[1].parent is not None):
        if module.root.variable is None:
            module.variable = name
    # The last name set wins, which makes it the first plain variable.
    tensors = [item for item in reversed(variables) if isinstance(item[1], Tensor)]
    for name, tensor in tensors:
        if internals.base(tensor) is tensor:
            memory = memories.known.get(internals.address(tensor))
            if memory:
                memory.variable = name
        # Asking for the node of a view that has been written would rebuild it.
        is_safe = internals.base(tensor) is tensor or internals.version(tensor) == 0
        if is_safe and (node := record_of(tensor.grad_fn)):
            node.variable = name


def review_live_saves(ledger: Ledger, namespace: Namespace) -> None:
    """A backward that ran unwatched freed saves without our knowing."""
    tensors = [value for _, value in _variables(namespace) if isinstance(value, Tensor)]
    reachable = real_nodes(map(newest_node, tensors))
    for save, node in ledger.live.copy().items():
        if node not in reachable:
            ledger.unconfirmed.add(save)
        elif node and save.keeping is Keeping.CHECKED:
            ledger.unconfirmed.discard(save)
            if failure.is_freed(reachable[node]):
                node.freed_unwatched = True
                ledger.release(node.saves, Verdict.BACKWARD_DONE)
