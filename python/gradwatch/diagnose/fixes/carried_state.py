"""Ending a graph with its turn of the loop: detach or reset the state, and restart the sum."""

import ast
from collections.abc import Callable

from gradwatch.diagnose.evidence.activations import Activation, Statement
from gradwatch.diagnose.evidence.bindings import has_role, nodes_in
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.evidence.turns import Holder, Turn
from gradwatch.diagnose.fixes import detaching, retention
from gradwatch.diagnose.fixes.fix import Fix, offer
from gradwatch.diagnose.fixes.ranking import in_some_function
from gradwatch.diagnose.source import flow
from gradwatch.diagnose.source.patch import Patch, as_kind, indentation_step, known, only, require
from gradwatch.trace import graphs
from gradwatch.trace.model import Node
from gradwatch.trace.variables import Container, Function, Instance, Role, TensorValue
from gradwatch.wording import code, listing


def keeps_every_weight_training(story: Story) -> bool:
    """Whether each wanted weight is still reached once the old graph is cut off."""
    training = story.training
    wanted = training.reached if training.wanted is None else training.reached & training.wanted
    return bool(training.fresh_weights) and wanted <= training.fresh_weights


def _end_graphs(turn: Turn, key: str, lines_for: Callable[[Turn, list[Holder]], list[str]]) -> Fix:
    story, patch = turn.story, Patch()
    piles = [holder for holder in turn.holders if turn.is_collection(holder)]
    states = [holder for holder in turn.holders if holder not in piles]
    require(all(map(turn.is_recurrent, states)))
    for pile in piles:
        _restart(patch, turn, pile)
    if states:
        require(keeps_every_weight_training(story))
        patch.insert_after(turn.activation.tree, turn.end(states), lines_for(turn, states))
    key = f"{key}_and_restart" if piles and states else "start_afresh" if piles else key
    patch = retention.drop_needless(story, patch)
    return offer(story, key, patch, carriers=_names(states or piles), sums=_names(piles))


def _names(holders: list[Holder]) -> str:
    return listing([code(holder.text) for holder in holders])


def _restart(patch: Patch, turn: Turn, pile: Holder) -> None:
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


def _detaching_lines(turn: Turn, states: list[Holder]) -> list[str]:
    return [line for state in states for line in _detach(turn, state)]


def _detach(turn: Turn, state: Holder) -> list[str]:
    value, text = state.value, state.text
    if isinstance(value, Container) and value.kind is dict:
        with_graph = {key: item for key, item in value.items.items() if nodes_in(item)}
        if len(with_graph) < value.length:
            items = ((f"{text}[{key!r}]", item) for key, item in with_graph.items())
            return [f"{item} = {detaching.detached(item, held)}" for item, held in items]
    is_list = isinstance(value, Container) and value.kind is list
    target = f"{text}[:]" if is_list and state.path not in turn.access.binds else text
    return [f"{target} = {detaching.detached(text, value)}"]


@in_some_function
def detach_state(story: Story, activation: Activation) -> Fix:
    return _end_graphs(Turn(story, activation), "detach_state", _detaching_lines)


def _resetting(turn: Turn, state: Holder) -> tuple[Instance, str]:
    """The state's owner, and what follows its name in the statement that starts it afresh."""
    bindings, attribute = turn.activation.bindings, state.path[-1]
    owner = bindings.at(state.path[:-1]) if len(state.path) > 1 else None
    if not isinstance(owner, Instance):
        return known(None)
    first_value = None
    for name, method in owner.attributes.items():
        found = turn.story.syntax.definition(method.code) if isinstance(method, Function) else None
        if found is None or not found[1].args.args:
            continue
        tree, definition = found
        own = (definition.args.args[0].arg, attribute)
        access = flow.access(definition.body, lambda _: flow.Access())
        is_bare = len(definition.args.args) - len(definition.args.defaults) == 1
        resets = own in access.binds and not flow.overlap([own], access.reads)
        if name != "__init__" and is_bare and resets:
            return owner, f".{name}()"
        if name == "__init__":
            for node in ast.walk(definition):
                match node:
                    case ast.Assign([target], ast.Constant() as value) if (
                        flow.path_of(target) == own
                    ):
                        first_value = f"{attribute} = {tree.text(value)}"
    return owner, known(first_value)


def _resetting_lines(turn: Turn, states: list[Holder]) -> list[str]:
    bindings = turn.activation.bindings
    resets = {"".join(state.path[:-1]) + _resetting(turn, state)[1]: state for state in states}
    kinds = {_resetting(turn, state)[0].name for state in states}
    roots = {_outermost_module(turn, state) for state in states}
    is_many = len({state.path[:-1] for state in states}) > 1
    if is_many and len(kinds) == len(roots) == 1 and None not in roots:
        (kind,), (root,) = kinds, roots
        if has_role(bindings.evaluate(ast.Name(kind)), Role.MODULE_CLASS):
            step = indentation_step(turn.activation.tree)
            layer = "layer" if bindings.evaluate(ast.Name("layer")) is None else "stateful"
            actions = dict.fromkeys(_resetting(turn, state)[1] for state in states)
            head = [f"for {layer} in {root}.modules():", f"{step}if isinstance({layer}, {kind}):"]
            return head + [f"{step * 2}{layer}{action}" for action in actions]
    return list(resets)


def _outermost_module(turn: Turn, state: Holder) -> str | None:
    parts = (state.path[:length] for length in range(1, len(state.path)))
    modules = (part for part in parts if has_role(turn.activation.bindings.at(part), Role.MODULE))
    return next(map("".join, modules), None)


@in_some_function
def reset_state(story: Story, activation: Activation) -> Fix:
    turn = Turn(story, activation)
    # A state that changes once in each step, such as a moving average, is there to last.
    require(all(_is_unrolled(turn, holder) or _has_reset(turn, holder) for holder in turn.holders))
    return _end_graphs(turn, "reset_state", _resetting_lines)


def _has_reset(turn: Turn, state: Holder) -> bool:
    return _resetting(turn, state)[1].endswith("()")


def _is_unrolled(turn: Turn, state: Holder) -> bool:
    """One layer renewed it several times for this loss, as over the steps of a sequence."""
    story = turn.story
    newest = next(iter(nodes_in(state.value)))
    calls = {
        node.call
        for node in graphs.reachable([newest])
        if node.call and not story.is_old(node) and story.is_alike(node, newest)
    }
    layers = [call.scope.module if call.scope else None for call in calls]
    return len(layers) > len(set(layers))


@in_some_function
def reset_sequence_state(story: Story, activation: Activation) -> Fix:
    """The state starts as a plain number, or has a reset that nothing calls: it is per sequence."""
    turn = Turn(story, activation)
    for holder in turn.holders:
        require(isinstance(holder.value, TensorValue | Container) and _is_unrolled(turn, holder))
        require(not _resetting(turn, holder)[1].endswith("None"))
    return _end_graphs(turn, "reset_state", _resetting_lines)


def is_carried_state(story: Story) -> bool:
    """Each old result has a successor in this loss that was computed from it."""
    training = story.training

    def has_successor(old: Node) -> bool:
        return any(not story.is_old(n) and story.is_alike(n, old) for n in story.leading_to([old]))

    is_safe = story.is_repeated and keeps_every_weight_training(story)
    return is_safe and story.feeds_another_model and all(map(has_successor, training.carriers))


@in_some_function
def score_handed_on(story: Story, activation: Activation) -> Fix:
    """An output from before the step becomes the next turn's, as in `value = next_value`."""
    turn = Turn(story, activation)
    patch, tree = Patch(), activation.tree
    for holder in turn.holders:
        handing = only(turn.changing(holder.path))
        name = as_kind(_value_for(handing, holder.path), ast.Name)
        making = only(turn.changing((name.id,)))
        require(making.index < turn.turning.index < handing.index and not making.events)
        since = activation.statements[making.index : handing.index]
        require(not flow.overlap(making.access.reads, (p for s in since for p in s.access.changes)))
        patch.replace(tree, name, tree.text(_value_for(making, (name.id,))))
    patch = retention.drop_needless(story, patch)
    return offer(story, "score_handed_on", patch, carriers=_names(turn.holders))


def _value_for(statement: Statement, path: flow.Path) -> ast.expr:
    """The expression that the statement assigns to the variable."""
    values = (n for n in statement.walk() if isinstance(n, ast.expr))
    targets = ((value, statement.tree.assigned(value)) for value in values)
    return only([value for value, target in targets if target and flow.path_of(target) == path])
