"""A computed tensor that has taken the place of the one leaf behind it.

After `w = torch.randn(3, requires_grad=True) * 0.01`, or `w = w.clamp(0, 1)`, the gradient goes
to a tensor that no variable holds.
"""

import ast
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.evidence.values import descendants, has_role, weights_of
from gradwatch.diagnose.source import syntax
from gradwatch.diagnose.source.arguments import possible_arguments_on
from gradwatch.diagnose.source.patch import UnsureError, as_kind, known, only, require
from gradwatch.diagnose.source.syntax import Syntax, Tree
from gradwatch.trace import graphs
from gradwatch.trace.frames import instruction_key
from gradwatch.trace.incident import Incident
from gradwatch.trace.model import STEP_OP, Call, IncidentKind, Memory, Node
from gradwatch.trace.recording import Recording
from gradwatch.trace.variables import Function, Role, TensorValue, Value

MOST_NODES = 16
"""Between it and its leaf. Every node of a long graph may be asked."""


class StandIn(NamedTuple):
    node: Node
    leaf: Node
    tree: Tree
    value: ast.expr
    """The expression that made it."""
    given: ast.expr
    """The expression that was the leaf: the call that made it, or its variable."""
    is_reassigned: bool
    """It is the first to take over the leaf's variable, as in `w = w - rate * w.grad`."""

    @property
    def targets(self) -> set[str]:
        return self.tree.stored_by(self.tree.statement(self.value))

    @property
    def is_in_one_statement(self) -> bool:
        return self.given in ast.walk(self.value)


def _as_stand_in(source: Syntax, node: Node) -> StandIn:
    behind = [node]
    for one in behind:
        behind += (inner for inner in dict.fromkeys(one.inputs) if inner not in behind)
        require(len(behind) <= MOST_NODES)
    leaf = only([one for one in behind if one.leaf])
    require(not (memory := known(leaf.leaf)).owners)
    calls = sorted({known(one.call) for one in behind if not one.leaf}, key=lambda call: call.time)
    tree, made = known(source.value_of(node.call))
    first, _ = known(source.of(calls[0]))
    passed = possible_arguments_on(source, calls[0], memory.address)
    places = map(known, map(source.of, calls))
    earlier = [(t, t.statement(n)) for t, n in places if t.statement(n) is not tree.statement(made)]
    for value in (as_kind(made, ast.expr), *tree.renamings(tree.statement(made))):
        stored, target = tree.stored_by(tree.statement(value)), tree.assigned(value)
        replaced = {tree.text(target)} if target else stored
        variable = next((one for one in passed if first.text(one) in replaced), None)
        is_beside = all(t.function(s) is tree.function(value) for t, s in earlier)
        if variable and is_beside and all(replaced.isdisjoint(t.stored_by(s)) for t, s in earlier):
            return StandIn(node, leaf, tree, value, variable, is_reassigned=True)
        given = variable or next((one for one in passed if _makes(source, one, memory)), None)
        if given and all(stored and t.stored_by(s) == stored for t, s in earlier):
            return StandIn(node, leaf, tree, value, given, is_reassigned=False)
    return _returned_by_a_helper(source, node, leaf, calls)


def _returned_by_a_helper(source: Syntax, node: Node, leaf: Node, calls: list[Call]) -> StandIn:
    """As in `w = project(w)`, where all that lies between the two was computed in that call."""
    callers = [[*map(source.at, source.sites.user_stack(call)[1:])] for call in calls]
    for tree, call in filter(None, callers[-1]):
        target = tree.assigned(call)
        if isinstance(call, ast.Call) and target and all((tree, call) in one for one in callers):
            passed = (*call.args, *(given.value for given in call.keywords))
            variable = only([one for one in passed if tree.text(one) == tree.text(target)])
            return StandIn(node, leaf, tree, call, variable, is_reassigned=True)
    raise UnsureError


def _makes(source: Syntax, given: ast.expr, leaf: Memory) -> bool:
    """No call shows `torch.Tensor(3)` or `from_numpy`, so for those the name has to tell."""
    made = leaf.maker
    places = filter(None, map(source.at, source.sites.user_stack(made) if made else ()))
    is_within = any(node in ast.walk(given) for _, node in places)
    return is_within or syntax.called_name(given) in ("Parameter", "Variable")


def _found_among(source: Syntax, nodes: Iterable[Node]) -> Iterator[StandIn]:
    for node in dict.fromkeys(nodes):
        with suppress(UnsureError):
            yield _as_stand_in(source, node)


def of(story: Story) -> list[StandIn]:
    """The one at fault first, and then the others that its function made."""
    candidates = _at_fault(story)
    if not candidates:
        return []
    everything = [value for one in story.activations for _, value in one.bindings.everything()]
    named = _named_leaves(everything)
    if not (found := [one for one in candidates if one.leaf.leaf not in named]):
        return []
    home = found[0].tree.function(found[0].value)
    held = (one.node for one in everything if isinstance(one, TensorValue) and one.node)
    others = (one for one in _found_among(story.syntax, held) if one.leaf.leaf not in named)
    beside = (one for one in others if one.tree.function(one.value) is home)
    return list({one.value: one for one in reversed((*found, *beside))}.values())[::-1]


def _at_fault(story: Story) -> list[StandIn]:
    if story.kind in (IncidentKind.NOT_LEAF, IncidentKind.UNREACHED):
        return [*_found_among(story.syntax, [known(story.node)])]
    carriers = (old for old, new in story.training.handovers if new and story.is_repeated)
    carried = _found_among(story.syntax, carriers)
    return [one for one in carried if is_optimized(story, one) or not _is_state(story, one)]


def _named_leaves(values: list[Value]) -> set[Memory]:
    """Those that a variable, a module or a closure holds. An optimizer gives no name."""
    closures = (one.enclosing for one in values if isinstance(one, Function))
    enclosed = descendants([((), value) for one in closures for value in one.values()])
    holders = (*values, *(value for _, value in enclosed))
    owners = (one for one in holders if not has_role(one, Role.OPTIMIZER))
    return {leaf for one in owners for leaf in weights_of(one)}


def is_optimized(story: Story, one: StandIn) -> bool:
    return story.training.is_in_an_optimizer(one.leaf.leaf)


def is_update(story: Story, one: StandIn) -> bool:
    """It comes after backward in each turn, and so is no part of the forward pass."""
    places = ((here, here.statement_of(one.node.call)) for here in story.activations)
    return any(made and made.index > here.running.index for here, made in places)


def _is_state(story: Story, one: StandIn) -> bool:
    """Each forward pass computes it from the last, as in a simulation."""
    again = (node for node in story.graph if node is not one.node)
    return any(story.is_alike(node, one.node) for node in again) and not is_update(story, one)


def untrained_parameters(recording: Recording, source: Syntax) -> list[Incident]:
    """The attributes that were made as `nn.Parameter(...).to(device)`, in a watch that trains."""
    steps = [one for one in recording.operations.values() if one.call.op == STEP_OP]
    stepped = {write.memory.origin for one in steps for write in one.writes}
    found: dict[Hashable, Incident] = {}
    for backward in recording.backwards.values() if steps and not recording.alarmed else ():
        graph = backward.executing
        loose = {one for one in graph if one.is_parameter and not known(one.leaf).owners}
        results = (one for one in graphs.leading_to(graph, loose) if _is_set_up(one))
        for one in _found_among(source, sorted(results, key=lambda node: node.serial)):
            is_attribute = any("." in target for target in one.targets)
            if is_attribute and parameter_call(one) and one.node.call not in stepped:
                incident = Incident(IncidentKind.UNREACHED, one.node, backward=backward)
                found.setdefault(instruction_key(known(one.node.call)), incident)
    return list(found.values())


def _is_set_up(node: Node) -> bool:
    return bool(node.is_result and node.call and not node.call.scope)


def parameter_call(one: StandIn) -> ast.Call | None:
    """The `nn.Parameter(...)` that its expression starts from."""
    call = one.given
    is_bare = isinstance(call, ast.Call) and one.leaf.is_parameter and one.is_in_one_statement
    return as_kind(call, ast.Call) if is_bare and syntax.called_name(call) == "Parameter" else None
