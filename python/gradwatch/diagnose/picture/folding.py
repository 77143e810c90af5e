"""Folding a graph into modules, repeats and runs, and deciding which of them open."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Hashable, Iterator
from dataclasses import dataclass, field
from itertools import groupby

from gradwatch.diagnose.picture.repeats import Loops, repetition
from gradwatch.diagnose.source import names
from gradwatch.diagnose.source.names import Namer
from gradwatch.format import types as fmt
from gradwatch.trace.model import Module, Node, Scope
from gradwatch.wording import say

MOST_CHILDREN = 30
MOST_BESIDE_FOCUS = 9
NEIGHBOURS = 2
BOXES_WITHOUT_FOCUS = 24


@dataclass(eq=False)
class Group:
    kind: fmt.GroupKind
    label: str
    children: list[Group | Node] = field(default_factory=list)
    class_name: str = ""
    repeats: int = 0
    open: bool = False
    is_loop: bool = False


@dataclass
class Folded:
    groups: list[fmt.Group] = field(default_factory=list)
    homes: dict[Node, int] = field(default_factory=dict)
    """The innermost group of each node."""
    modules: dict[Node, str] = field(default_factory=dict)
    """The module call that made each node."""


Item = Group | Node


def _nodes(item: Item) -> Iterator[Node]:
    if isinstance(item, Node):
        yield item
    else:
        for child in item.children:
            yield from _nodes(child)


class Folder:
    """Only nodes that are adjacent in time are folded together, so folding makes no cycle."""

    def __init__(self, namer: Namer, focus: set[Node], shown: set[Node]) -> None:
        self.namer = namer
        self.focus = focus
        self.shown = shown
        """The graph on which the viewer opens."""
        self._modules: dict[Node, str] = {}
        self._layers: dict[Node, str] = {}
        """The modules of one node, which get no group."""

    def fold(self, nodes: list[Node], kept: Container[Node]) -> Folded:
        """All `nodes` are folded, so that a group can say how many of its own are not `kept`."""
        top = self._by_module([node for node in nodes if not node.leaf])
        self._tidy(top)
        if not self.focus:
            self._open_while_small(top)
        folded = Folded(modules=self._modules)
        _flatten(top, None, kept, folded)
        return folded

    def _by_module(self, nodes: list[Node]) -> Group:
        top = Group("run", "", open=True)
        groups: dict[Scope, Group] = {}
        calls: dict[tuple[Scope | None, Module], list[Scope]] = defaultdict(list)

        def group_of(scope: Scope | None) -> Group:
            if scope and scope not in groups:
                module = scope.module
                groups[scope] = Group("module", self.namer.module(module), [], module.class_name)
                group_of(scope.parent).children.append(groups[scope])
                calls[scope.parent, module].append(scope)
            return groups[scope] if scope else top

        for node in nodes:
            group_of(node.call.scope if node.call else None).children.append(node)
        first = self._first_calls([*nodes, *self.shown])
        for key, same in calls.items():
            for scope in same if len(same) > 1 else ():
                number = scope.number - first[key] + 1
                groups[scope].label = say("group.call", module=groups[scope].label, number=number)
        for group in groups.values():
            self._modules |= {
                node: group.label for node in group.children if isinstance(node, Node)
            }
        return top

    @staticmethod
    def _first_calls(nodes: list[Node]) -> dict[tuple[Scope | None, Module], int]:
        """A module's calls are numbered from its first in the graph, drawn or not."""
        first: dict[tuple[Scope | None, Module], int] = {}
        for scope in {node.call.scope for node in nodes if node.call}:
            while scope:
                key = (scope.parent, scope.module)
                first[key] = min(first.get(key, scope.number), scope.number)
                scope = scope.parent
        return first

    def _has_focus(self, item: Item) -> bool:
        return item.open if isinstance(item, Group) else item in self.focus

    def _tidy(self, group: Group) -> None:
        children: list[Item] = []
        for child in group.children:
            if isinstance(child, Group):
                self._tidy(child)
                lone = child.children[0] if len(child.children) == 1 else None
                # A box around one node says nothing, unless it tells where the fault lies.
                if isinstance(lone, Node) and not child.open:
                    self._layers[lone], child = child.label, lone
            children.append(child)
        group.open |= any(map(self._has_focus, children))
        children = self._fold_repeats(children)
        if any(map(self._has_focus, children)) and len(children) > MOST_BESIDE_FOCUS:
            children = self._fold_far_from_focus(children)
        else:
            children = self._in_chunks(children)
        group.children = children

    def _is_shown(self, item: Item) -> bool:
        return next(_nodes(item)) in self.shown

    def _signature(self, item: Item) -> Hashable:
        if self._has_focus(item):
            return item
        if isinstance(item, Group):
            return item.class_name, self._is_shown(item)
        site = self.namer.sites.of(item.call)
        return item.name, site and site.span, self._is_shown(item)

    def _origin(self, item: Item) -> Hashable:
        """The same for two items only if a loop came round to the same code and module again."""
        node = next(_nodes(item))
        if (call := node.call) is None:
            return node.name
        stack = tuple(map(id, self.namer.sites.user_stack(call)))
        return node.name, call.scope and call.scope.module, stack, node in self.shown

    def _stands_above(self, *items: Item) -> bool:
        """Whether the first is made on an earlier line, in the function where their stacks part."""
        calls = (next(_nodes(item)).call for item in items)
        stacks = (self.namer.sites.user_stack(call)[::-1] if call else [] for call in calls)
        for one, other in zip(*stacks, strict=False):
            if one is not other:
                return bool(one.is_beside(other) and one.span[1] < other.span[0])
        return False

    def _fold_repeats(self, items: list[Item]) -> list[Item]:
        signatures = [self._signature(item) for item in items]
        loops = Loops(
            lambda: list(map(self._origin, items)),
            lambda one, other: self._stands_above(items[one], items[other]),
        )
        folded: list[Item] = []
        start = 0
        while start < len(items):
            period, count = repetition(signatures, start)
            if count == 1 or loops.is_mid_turn(start, period):
                folded.append(items[start])
                start += 1
                continue
            turns = [items[start + i * period : start + (i + 1) * period] for i in range(count)]
            folded.append(self._repeat(turns, loops.turn_number(start, period)))
            start += period * count
        return folded

    def _repeat(self, turns: list[list[Item]], first_number: int | None) -> Group:
        """Turns are numbered if they are a loop's, and otherwise named by what they hold."""
        first, kind = turns[0][0], ""
        if len(turns[0]) == 1:
            kind = first.class_name if isinstance(first, Group) else names.node_name(first)
        label = self._label([item for turn in turns for item in turn])
        if first_number is None:
            parts = [self._run(self._in_chunks(turn)) for turn in turns]
        else:
            parts = [
                Group("run", say("group.turn", number=number), self._in_chunks(turn))
                for number, turn in enumerate(turns, first_number)
            ]
        return Group(
            "repeat",
            label,
            self._in_chunks(parts),
            kind,
            len(turns),
            is_loop=first_number is not None,
        )

    def _fold_far_from_focus(self, items: list[Item]) -> list[Item]:
        centres = [index for index, item in enumerate(items) if self._has_focus(item)]

        def stretch(index: int) -> tuple[bool, bool]:
            near = any(abs(index - centre) <= NEIGHBOURS for centre in centres)
            return near, self._is_shown(items[index])

        folded: list[Item] = []
        for (near, _), indexes in groupby(range(len(items)), stretch):
            part = [items[index] for index in indexes]
            folded += part if near or len(part) < 3 else [self._run(self._in_chunks(part))]
        return folded

    def _in_chunks(self, items: list[Item]) -> list[Item]:
        while len(items) > MOST_CHILDREN:
            size = min(MOST_CHILDREN, max(10, len(items) // 10))
            items = [self._run(items[at : at + size]) for at in range(0, len(items), size)]
        return items

    def _run(self, items: list[Item]) -> Item:
        return items[0] if len(items) == 1 else Group("run", self._label(items), items)

    def _label(self, items: list[Item]) -> str:
        first, last = (self._name(item) for item in (items[0], items[-1]))
        first, last = first.partition(" … ")[0], last.rpartition(" … ")[2]
        return first if first == last else say("group.range", first=first, last=last)

    def _name(self, item: Item) -> str:
        if isinstance(item, Group):
            return item.label
        return self._layers.get(item) or self.namer.label(item) or names.forward_name(item)

    def _open_while_small(self, top: Group) -> None:
        level, drawn = [top], sum(map(self._is_shown, top.children))
        while level:
            level = [
                c for g in level for c in g.children if isinstance(c, Group) and self._is_shown(c)
            ]
            drawn += sum(len(group.children) - 1 for group in level)
            if drawn > BOXES_WITHOUT_FOCUS:
                return
            for group in level:
                group.open = True


def _flatten(group: Group, index: int | None, kept: Container[Node], folded: Folded) -> None:
    for child in group.children:
        if isinstance(child, Node):
            if index is not None:
                folded.homes[child] = index
            continue
        is_kept = [node in kept for node in _nodes(child)]
        if any(is_kept):
            left_out = is_kept.count(False) or None
            folded.groups.append(
                {
                    "kind": child.kind,
                    "label": child.label,
                    "detail": _detail(child, sum(is_kept), len(is_kept)),
                    **fmt.present(parent=index, open=child.open, left_out=left_out),
                }
            )
            _flatten(child, len(folded.groups) - 1, kept, folded)


def _detail(group: Group, kept: int, total: int) -> str:
    if kept < total:
        return say("group.partial", count=kept, total=total)
    nodes = say("words.nodes", count=total)
    if group.kind == "run":
        return nodes
    key = "loop" if group.is_loop else group.kind if group.class_name else "blocks"
    return say(f"group.{key}", kind=group.class_name, count=group.repeats, nodes=nodes)
