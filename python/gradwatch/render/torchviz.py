"""torchviz's picture of a live graph, with stale tensors and their writers marked.

torchviz reads every saved tensor, which raises on a broken or freed graph. So it is given
stand-ins for the nodes, which hold only what could be read.
"""

import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import graphviz
from torch import Tensor

from gradwatch.record.inspection import StaleSave, find_stale_saves
from gradwatch.record.torch import modes, nodes, tensors
from gradwatch.record.torch.nodes import RealNode
from gradwatch.render.palette import BLUE, BLUE_TINT, RED, RED_TINT
from gradwatch.render.prose import printable
from gradwatch.wording import say

_SAVED_PREFIX = "_saved_"


def make_dot(
    var: Tensor | Sequence[Tensor],
    params: Mapping[str, Tensor] | None = None,
    show_attrs: bool = False,
    show_saved: bool = False,
    max_attr_chars: int = 50,
) -> graphviz.Digraph:
    """Draw the graph behind `var` as `torchviz.make_dot` does, and mark what breaks backward.

    A node with a stale tensor gets a blue border, and that tensor and its writer are red.

    Args:
        var: The output, or a tuple or list of outputs.
        params: Names for leaf tensors, as from `dict(model.named_parameters())`.
        show_attrs: List what each node saved, inside its box.
        show_saved: Draw the tensors that built-in nodes saved.
        max_attr_chars: The length at which `show_attrs` cuts a value.
    """
    roots = list(var) if isinstance(var, tuple | list) else [var]
    outputs = [root for root in roots if isinstance(root, Tensor)]
    if others := [root for root in roots if not isinstance(root, Tensor)]:
        key = "misuse.make_dot" if others[0] is var else "misuse.make_dot_member"
        raise TypeError(say(key, kind=type(others[0]).__name__))
    stale = find_stale_saves(outputs)
    stand_ins = _StandIns(stale, read_saved=show_attrs or show_saved)
    names = {_escape(str(name)): tensor for name, tensor in (params or {}).items()}
    with modes.unobserved(), warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # torchviz uses distutils
        import torchviz

        drawn = tuple(stand_ins.for_output(output) for output in outputs)
        with _recursion_room(len(stand_ins.nodes)):
            dot = torchviz.make_dot(drawn, names, show_attrs, show_saved, max_attr_chars)
        stand_ins.name_outputs(dot, names)
    for index, save in enumerate(stale):
        _mark(dot, f"stale{index}", save, stand_ins.nodes)
    return dot


class _Output:
    """What torchviz asks of an output tensor."""

    def __init__(self, tensor: Tensor, grad_fn: object, base: object) -> None:
        self.size = tensor.size
        self.grad_fn = grad_fn
        self._base = base

    def _is_view(self) -> bool:
        return self._base is not None


class _StandIns:
    def __init__(self, stale: list[StaleSave], *, read_saved: bool) -> None:
        self.nodes: dict[RealNode, Any] = {}
        self._outputs: dict[int, object] = {}
        self._stale = {(save.node, save.slot) for save in stale}
        self._read_saved = read_saved

    def for_output(self, tensor: Tensor) -> object:
        base = tensors.base(tensor)
        if tensor.grad_fn is None and base.grad_fn is None:
            return tensor
        key = tensors.identity(tensor)
        if key not in self._outputs:
            grad_fn = None if tensor.grad_fn is None else self._for_graph(tensor.grad_fn)
            drawn_base = None if base is tensor else self.for_output(base)
            self._outputs[key] = _Output(tensor, grad_fn, drawn_base)
        return self._outputs[key]

    def name_outputs(self, dot: graphviz.Digraph, names: dict[str, Tensor]) -> None:
        """torchviz finds a name by the `id` of a tensor, which a stand-in does not have."""
        for name, tensor in names.items():
            if output := self._outputs.get(tensors.identity(tensor)):
                dot.node(str(id(output)), f"{name}\n ({', '.join(map(str, tensor.shape))})")

    def _for_graph(self, root: RealNode) -> object:
        pending, added = [root], []
        while pending:
            if (node := pending.pop()) is not None and node not in self.nodes:
                self.nodes[node] = self._for_node(node)
                added.append(node)
                pending += [source for source, _ in node.next_functions]
        for node in added:
            inputs = [(self.nodes.get(source), number) for source, number in node.next_functions]
            self.nodes[node].next_functions = inputs
        return self.nodes[root]

    def _for_node(self, node: RealNode) -> object:
        stand_in = _class_named(type(node).__name__)()
        if isinstance(node, nodes.AccumulateGrad):
            stand_in.variable = node.variable
        if isinstance(node, nodes.CustomNode):
            try:
                tensors = node.saved_tensors
            except RuntimeError:
                tensors = self._still_sound(node, "tensors")
            stand_in.saved_tensors = [tensor for tensor in tensors if tensor is not None]
        elif self._read_saved:
            for attribute in dir(node):
                if attribute.startswith(_SAVED_PREFIX):
                    setattr(stand_in, attribute, self._saved_value(node, attribute))
        return stand_in

    def _saved_value(self, node: RealNode, attribute: str) -> object:
        slot = attribute.removeprefix(_SAVED_PREFIX)
        if (node, slot) in self._stale:
            return say("drawing.stale_attribute")
        try:
            return getattr(node, attribute)
        except RuntimeError:
            return self._still_sound(node, slot) or say("drawing.unreadable_attribute")

    def _still_sound(self, node: RealNode, slot: str) -> tuple[Tensor | None, ...]:
        """A list of saved tensors that PyTorch refused as a whole, with gaps for the bad ones."""
        return tuple(
            item if isinstance(item, Tensor) and (node, name) not in self._stale else None
            for name, item in nodes.saved_objects(node)
            if name.startswith(f"{slot}[")
        )


@cache
def _class_named(name: str) -> Any:
    return type(name, (), {})  # torchviz labels a node with the name of its class


@contextmanager
def _recursion_room(depth: int) -> Iterator[None]:
    """torchviz calls itself once for each node of a chain."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + depth)
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)


def _escape(text: str) -> str:
    return str(graphviz.escape(printable(text).replace("&", "&amp;")))


def _mark(dot: graphviz.Digraph, name: str, save: StaleSave, nodes: dict[RealNode, Any]) -> None:
    """Naming a box again in DOT adds to its attributes, and keeps torchviz's label."""
    red = {"color": RED, "fillcolor": RED_TINT, "penwidth": "2"}
    arrow = {"fontname": "monospace", "fontsize": "10", "penwidth": "1.6"}
    versions = say("drawing.stale_versions", saved=save.saved_version, now=save.version)
    dot.node(name, f"{_escape(save.slot)}\n{versions}", style="rounded,filled", **red)
    if save.writer in nodes or save.write_text:
        if save.writer in nodes:
            writer, caption = str(id(nodes[save.writer])), save.write_text or say("drawing.writes")
            dot.node(writer, **red)
        else:
            writer, caption = f"writer {hash(save.write_text)}", say("drawing.writes")
            dot.node(writer, _escape(save.write_text or ""), style="filled,dashed", **red)
        label = f" {_escape(caption)}"
        dot.edge(name, writer, label, dir="back", color=RED, fontcolor=RED, **arrow)
    saver = str(id(nodes[save.node]))
    dot.node(saver, color=BLUE, fillcolor=BLUE_TINT, penwidth="2")
    dot.edge(
        saver, name, " " + say("drawing.saves"), style="dashed", color=BLUE, fontcolor=BLUE, **arrow
    )
