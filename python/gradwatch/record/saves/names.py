"""Learning the names of tensors and modules from the user's variables."""

from collections.abc import Iterator, Mapping
from itertools import chain, filterfalse, islice
from typing import Any

from torch import Tensor, nn

from gradwatch.record.calls import modules, storages
from gradwatch.record.saves import graph
from gradwatch.record.torch import nodes, tensors
from gradwatch.trace import graphs
from gradwatch.trace.recording import Recording

Namespace = Mapping[str, Any]
Variables = list[tuple[str, Any]]
MOST_ITEMS = 32
_NAMED = (Tensor, nn.Module)
_private: set[str] = set()
"""IPython adds a name or two for each cell, and those must cost next to nothing."""


def variables_in(namespace: Namespace) -> Variables:
    """Tensors and modules, plain variables first. No code of the user's is run to find them."""
    plain: Variables = []
    inner: Variables = []
    for name in filterfalse(_private.__contains__, list(namespace)):
        kind = type(value := namespace.get(name))
        if str(name).startswith(("_", "Out")):
            _private.add(name)
        elif issubclass(kind, _NAMED):
            plain.append((name, value))
        elif kind in (list, tuple, dict):
            inner += [(f"{name}[{key!r}]", item) for key, item in _items(value)]
    return plain + inner


def _items(container: Any) -> Iterator[tuple[str | int, Any]]:
    if type(container) is dict:
        items = list(islice(container.copy().items(), MOST_ITEMS) if len(container) < 1000 else ())
    else:
        items = list(enumerate(container[:MOST_ITEMS]))
    return (one for one in items if type(one[0]) in (str, int) and issubclass(type(one[1]), _NAMED))


def shown_by(recording: Recording, variables: Variables) -> Variables:
    """Without the tensors that are not in its picture, as most of a long notebook's are not."""
    if recording.incidents or recording.starved or recording.unwatched_nodes:
        return variables
    roots = chain(recording.loose_nodes, *(one.roots for one in recording.backwards.values()))
    shown = {write.memory.address for one in recording.operations.values() for write in one.writes}
    for node in graphs.reachable(roots):
        if node.leaf:
            shown.add(node.leaf.address)
        elif node.call:
            shown.update(node.call.arguments, node.call.results)
        for save in node.saves:
            shown.add(save.memory.address)
    return [
        (name, value)
        for name, value in variables
        if not issubclass(type(value), Tensor) or tensors.address(value) in shown
    ]


def learn(variables: Variables) -> None:
    named = [(name, modules.describe(it)) for name, it in variables if isinstance(it, nn.Module)]
    for _, module in named:
        module.variable = None
    for name, module in sorted(named, key=lambda item: item[1].parent is not None):
        if module.root.variable is None:
            module.variable = name
    # The last name set wins, which makes it the first plain variable.
    for name, tensor in reversed(variables):
        if not isinstance(tensor, Tensor):
            continue
        is_whole = tensors.base(tensor) is tensor
        if is_whole and (storage := storages.known.get(tensors.address(tensor))):
            storage.describe(tensor).variable = name
        # Asking for the node of a view that has been written would rebuild it.
        is_safe = is_whole or tensors.version(tensor) == 0
        if is_safe and (node := graph.record_of(nodes.of(tensor))):
            node.variable = name
