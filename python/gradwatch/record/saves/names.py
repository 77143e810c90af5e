"""Learning the names of tensors and modules from the user's variables."""

from collections.abc import Iterator, Mapping
from itertools import filterfalse, islice
from typing import Any

from torch import Tensor, nn

from gradwatch.record.calls import modules, storages
from gradwatch.record.saves import graph
from gradwatch.record.torch import nodes, tensors

Namespace = Mapping[str, Any]
MOST_ITEMS = 32
_private: set[str] = set()
"""IPython adds a name or two for each cell, and those must cost next to nothing."""


def variables_in(namespace: Namespace) -> Iterator[tuple[str, Any]]:
    """Tensors and modules, plain variables first. No code of the user's is run to find them."""
    names = list(filterfalse(_private.__contains__, list(namespace)))
    _private.update(name for name in names if str(name).startswith(("_", "Out")))
    public: list[tuple[str, Any]]
    public = [(name, namespace.get(name)) for name in names if name not in _private]
    inner: list[tuple[str, Any]] = []
    for name, value in public:
        if type(value) in (list, tuple):
            inner += [(f"{name}[{index}]", item) for index, item in enumerate(value[:MOST_ITEMS])]
        elif type(value) is dict:
            items = islice(value.copy().items(), MOST_ITEMS) if len(value) < 1000 else ()
            inner += [(f"{name}[{key!r}]", item) for key, item in items if type(key) in (str, int)]
    return (item for item in public + inner if issubclass(type(item[1]), Tensor | nn.Module))


def learn(namespace: Namespace) -> None:
    variables = list(variables_in(namespace))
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
