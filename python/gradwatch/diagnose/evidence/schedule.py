"""The backward passes, steps and clearings of gradients that some statements will make.

The run ended at the error, so only the source can tell what comes next. The recorded variables
say which optimizer each expression is, and which of the user's functions each call enters.
"""

import ast
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import takewhile

from gradwatch.diagnose.evidence.bindings import Bindings
from gradwatch.diagnose.evidence.values import has_role, weights_of
from gradwatch.diagnose.source import flow
from gradwatch.diagnose.source.syntax import Loop, Tree, called_name
from gradwatch.trace.model import Memory
from gradwatch.trace.variables import (
    Constant,
    Container,
    Function,
    Instance,
    Role,
    TensorValue,
    Value,
)

Weights = frozenset[Memory]


class Act(Enum):
    BACKWARD = auto()
    GRAD = auto()
    """`autograd.grad`, which fills no `.grad`."""
    STEP = auto()
    USE_GRADS = auto()
    """A mention of `.grad`, as in an update by hand."""
    CLEAR = auto()
    FREEZE = auto()
    RESCALE = auto()
    """A scaler's `update`. It must not come between a backward and the step that unscales it."""


@dataclass(frozen=True, eq=False)
class Event:
    act: Act
    tree: Tree
    node: ast.expr | ast.stmt
    subject: ast.expr | None
    """The loss, or the optimizer."""
    bindings: Bindings
    weights: Weights | None = None
    """None where they are not known."""
    is_next_turn: bool = False
    """It comes only once a loop has gone round."""
    conditions: frozenset[str] = frozenset()
    """The branches that it stands in, each by its test."""

    @property
    def is_step(self) -> bool:
        return self.act in (Act.STEP, Act.USE_GRADS)

    @property
    def is_inner_gradient(self) -> bool:
        """It is a part of the forward pass, as a gradient penalty is."""
        return self.act is Act.GRAD

    @property
    def optimizer(self) -> Value | None:
        return self.bindings.evaluate(self.subject)

    @property
    def has_inputs(self) -> bool:
        return any(given.arg == "inputs" for given in getattr(self.node, "keywords", ()))

    def may_touch(self, weights: Iterable[Memory]) -> bool:
        return self.weights is None or not self.weights.isdisjoint(weights)


def of_kind(events: Iterable[Event], *acts: Act) -> list[Event]:
    return [event for event in events if event.act in acts]


def events_in(tree: Tree, nodes: Iterable[ast.AST], bindings: Bindings) -> Iterator[Event]:
    """In the order in which they happen. Assignments on the way change `bindings`."""
    for node in nodes:
        match node:
            case ast.FunctionDef() | ast.ClassDef() | ast.Lambda():
                pass
            case ast.For(target, items, body):
                yield from _unrolled(tree, target, items, body, bindings)
            case ast.If():
                yield from _in_branches(tree, node, bindings)
            case ast.ExceptHandler(body=body) | ast.match_case(body=body):
                yield from _only_if(str(id(node)), events_in(tree, body, bindings))
            case ast.With(items, body):
                entering = [*events_in(tree, items, bindings)]
                leaving = [*_on_leaving(tree, items, bindings)]
                yield from entering[: len(entering) - len(leaving)]
                yield from events_in(tree, body, bindings)
                yield from leaving
            case ast.ListComp(result, [ast.comprehension(target, items)]):
                yield from _unrolled(tree, target, items, [result], bindings)
            case ast.Assign([ast.Attribute(_, "requires_grad")], flag) if _is_off(flag, bindings):
                yield Event(Act.FREEZE, tree, node, None, bindings)
            case ast.stmt() | ast.Call() if holders := _cleared_by(node):
                yield from (_on_weights(Act.CLEAR, tree, node, one, bindings) for one in holders)
            case ast.Assign([target], value):
                yield from events_in(tree, [value, target], bindings)
                # A computed value counts as the one at the alarm. A picked one may be another.
                is_picked = flow.holder_of(value) and not flow.path_of(value)
                if (found := bindings.evaluate(value)) or is_picked:
                    bindings.bind(target, found)
            case ast.Attribute(holder, "grad") if not tree.text(holder).endswith("autograd"):
                yield _on_weights(Act.USE_GRADS, tree, node, holder, bindings)
            case _:
                yield from events_in(tree, ast.iter_child_nodes(node), bindings)
                if isinstance(node, ast.Call):
                    yield from _called(tree, node, bindings)


def _in_branches(tree: Tree, choice: ast.If, bindings: Bindings) -> Iterator[Event]:
    """One that seems never to be taken still may be: a decorator can set a flag, for one."""
    is_taken = bindings.decides(choice.test)
    yield from events_in(tree, [choice.test], bindings)
    branches = [[*events_in(tree, block, bindings)] for block in (choice.body, choice.orelse)]
    sure = ({(e.act, e.weights) for e in events if not e.conditions} for events in branches)
    either_way = set.intersection(*sure)
    for outcome, events in zip((True, False), branches, strict=True):
        for event in events:
            is_sure = is_taken is outcome or (event.act, event.weights) in either_way
            yield from (
                [event] if is_sure else _only_if(f"{outcome} {ast.dump(choice.test)}", [event])
            )


def _only_if(condition: str, events: Iterable[Event]) -> Iterator[Event]:
    return (replace(event, conditions=event.conditions | {condition}) for event in events)


def _is_off(flag: ast.expr | None, bindings: Bindings) -> bool:
    value = bindings.evaluate(flag)
    return isinstance(value, Constant) and value.value is False


def _cleared_by(node: ast.AST) -> list[ast.expr]:
    """The tensors whose `.grad` it drops or zeroes by hand."""
    match node:
        case ast.Assign(targets, ast.Constant(None)) | ast.Delete(targets):
            pass
        case ast.Call(ast.Attribute(ast.Attribute(zeroed, "data") | zeroed, "zero_")):
            targets = [zeroed]
        case _:
            return []
    return [one.value for one in targets if isinstance(one, ast.Attribute) and one.attr == "grad"]


def events_after(tree: Tree, node: ast.AST, now: Bindings) -> list[Event]:
    """What the rest of its function does after a node, going once round each loop."""
    home, bindings, found = tree.function(node), now.copy(), list[Event]()
    for inner in takewhile(lambda up: up is not home, (node, *tree.ancestors(node))):
        parent = tree.parents[inner]
        if isinstance(inner, ast.stmt):
            found += events_in(tree, tree.below(inner), bindings)
        if isinstance(inner, ast.stmt | ast.ExceptHandler | ast.match_case):
            found += _after_block(tree, parent, tree.block(inner), bindings)
        else:
            parts = [*ast.iter_child_nodes(parent)]
            found += events_in(tree, parts[parts.index(inner) + 1 :], bindings)
            found += _called(tree, parent, bindings) if isinstance(parent, ast.Call) else ()
    return found


def _after_block(
    tree: Tree, owner: ast.AST, block: list[ast.stmt], bindings: Bindings
) -> Iterator[Event]:
    """What a compound statement still does, once one of its blocks has run."""
    match owner:
        case ast.For() | ast.AsyncFor() | ast.While() if block is owner.body:
            if not isinstance(owner, ast.While):
                yield from _on_resuming(owner.iter, bindings)
            yield from _next_turn(tree, owner, bindings)
            yield from events_in(tree, owner.orelse, bindings)
        case ast.Try(body, _, orelse, finalbody) if block is not finalbody:
            yield from events_in(tree, orelse + finalbody if block is body else finalbody, bindings)
        case ast.With(items):
            yield from _on_leaving(tree, items, bindings)


def _on_leaving(tree: Tree, items: list[ast.withitem], bindings: Bindings) -> Iterator[Event]:
    for manager in (item.context_expr for item in reversed(items)):
        yield from _on_resuming(manager, bindings)
        # One that is handed an optimizer, and cannot be read, has the block to step for.
        yield from (e for e in events_in(tree, [manager], bindings) if e.node is manager)


def _on_resuming(call: ast.expr, bindings: Bindings) -> list[Event]:
    """What a generator or a context manager of the user's does after its `yield`."""
    callee = bindings.callee(call) if isinstance(call, ast.Call) else None
    match [n for n in ast.walk(callee.definition) if isinstance(n, ast.Yield)] if callee else []:
        case [pause] if callee:
            return events_after(callee.tree, pause, callee.bindings)
    return []


def _next_turn(tree: Tree, loop: Loop, now: Bindings) -> list[Event]:
    bindings = now.copy()
    if not isinstance(loop, ast.While):
        bindings.bind(loop.target, None)
    return [replace(event, is_next_turn=True) for event in events_in(tree, loop.body, bindings)]


def _unrolled(
    tree: Tree, target: ast.expr, items: ast.expr, body: Iterable[ast.AST], bindings: Bindings
) -> Iterator[Event]:
    for value in bindings.elements(items) or [None]:
        inner = bindings.copy()
        inner.bind(target, value)
        yield from events_in(tree, body, inner)


def _on_weights(
    act: Act, tree: Tree, node: ast.expr | ast.stmt, owner: ast.expr, bindings: Bindings
) -> Event:
    value = bindings.evaluate(owner)
    is_known = isinstance(value, TensorValue | Container) or bool(weights_of(value))
    return Event(act, tree, node, owner, bindings, weights_of(value) if is_known else None)


def _called(tree: Tree, call: ast.Call, bindings: Bindings) -> Iterator[Event]:
    receiver = call.func.value if isinstance(call.func, ast.Attribute) else None
    called = bindings.evaluate(call.func)
    name = called_name(call)
    if isinstance(called, Instance) and called.role is Role.LIBRARY_FUNCTION:
        name = called.name  # it may have been imported under another
    owner, first = bindings.evaluate(receiver), next(iter(call.args), None)
    if receiver and name in ("step", "zero_grad") and has_role(owner, Role.OPTIMIZER):
        yield _on_weights(Act.STEP if name == "step" else Act.CLEAR, tree, call, receiver, bindings)
    elif callee := bindings.callee(call):
        yield from events_in(callee.tree, callee.definition.body, callee.bindings)
    elif name in ("step", "zero_grad") and (wrapped := _handed_on_to(owner)):
        yield Event(
            Act.STEP if name == "step" else Act.CLEAR, tree, call, receiver, bindings, wrapped
        )
    elif name == "update" and has_role(owner, Role.SCALER):
        yield Event(Act.RESCALE, tree, call, receiver, bindings, frozenset())
    elif name in ("backward", "manual_backward"):
        by_library = (
            isinstance(owner, Instance) or not receiver or tree.text(receiver) == "torch.autograd"
        )
        yield Event(Act.BACKWARD, tree, call, first if by_library else receiver, bindings)
    elif name == "grad" and not isinstance(called, Function):
        yield Event(Act.GRAD, tree, call, first, bindings)
    elif name == "requires_grad_" and _is_off(first, bindings):
        yield Event(Act.FREEZE, tree, call, None, bindings)
    elif receiver and name == "zero_grad":
        yield _on_weights(Act.CLEAR, tree, call, receiver, bindings)
    elif receiver and name == "step" and owner is None:
        yield Event(Act.STEP, tree, call, receiver, bindings)
    else:
        # Library code that is handed an optimizer, such as a scaler's `step`, steps with it.
        for argument in call.args if name != "unscale_" else ():
            is_scaled = name == "step" and has_role(owner, Role.SCALER)
            if is_scaled or has_role(bindings.evaluate(argument), Role.OPTIMIZER):
                yield _on_weights(Act.STEP, tree, call, argument, bindings)


def _handed_on_to(wrapper: Value | None) -> Weights:
    """The weights of the optimizer that it holds, if its `__getattr__` may pass a call on."""
    parts = wrapper.attributes if isinstance(wrapper, Instance) else {}
    held = (one for one in parts.values() if has_role(one, Role.OPTIMIZER))
    return frozenset().union(*map(weights_of, held if "__getattr__" in parts else ()))


def next_steps(events: list[Event]) -> list[Event]:
    """The updates that follow a backward, up to the backward after them."""
    found: list[Event] = []
    for event in events:
        if event.act in (Act.STEP, Act.USE_GRADS):
            found.append(event)
        elif (event.act is Act.BACKWARD or event.is_next_turn) and of_kind(found, Act.STEP):
            break
    return of_kind(found, Act.STEP) or found


def with_grads_left(events: Iterable[Event], filled: Weights) -> Iterator[tuple[Event, Weights]]:
    """Each event, with those of the weights whose gradients are not sure to be cleared by then."""
    clears = []
    for event in events:
        if event.act is Act.CLEAR:
            clears.append(event)
        sure = (clear for clear in clears if clear.conditions <= event.conditions)
        yield event, filled.difference(*(clear.weights or () for clear in sure))


def steps_that_use(events: Iterable[Event], filled: Weights) -> list[Event]:
    """The steps that use gradients which these weights hold now."""
    found = with_grads_left(events, filled)
    return [e for e, left in found if e.act is Act.STEP and not left.isdisjoint(e.weights or ())]


def weights_in(events: Iterable[Event]) -> Weights | None:
    found = [event.weights for event in events]
    return None if None in found else frozenset().union(*filter(None, found))
