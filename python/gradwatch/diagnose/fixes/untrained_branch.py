"""A broken branch that leads only to weights which the failing loss is not meant to train.

That is a generator under a discriminator's loss, a target network, or a finished stage. Each of
these fixes leaves the gradients of the optimizer that steps next exactly as they would be.
"""

import ast
from contextlib import suppress

from gradwatch.diagnose.evidence import accesses, losses, reach, references, rotation
from gradwatch.diagnose.evidence.activations import Activation, Statement
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.evidence.training import weights_under
from gradwatch.diagnose.evidence.values import nodes_in
from gradwatch.diagnose.fixes import detaching, retention, weights
from gradwatch.diagnose.fixes.fix import Fix, offer
from gradwatch.diagnose.fixes.ranking import in_some_function
from gradwatch.diagnose.fixes.repeating import repetition, statements_of
from gradwatch.diagnose.source import edits, flow
from gradwatch.diagnose.source.patch import Patch, UnsureError, as_kind, known, require
from gradwatch.diagnose.source.syntax import paired
from gradwatch.trace.model import IncidentKind, Node
from gradwatch.trace.variables import TensorValue
from gradwatch.wording import code, listing

_CALL_OF_A_MODULE = ast.Constant("forward")
"""It gets at that method without naming it."""


def _branch(story: Story) -> set[Node]:
    training = story.training
    require(training.wanted and (training.needed.isdisjoint(training.broken) or _is_mutual(story)))
    branch = training.doomed - training.needed
    require(not training.is_missed(weights_under(branch)))
    return branch


def _is_mutual(story: Story) -> bool:
    """Networks take turns at this one line, and the last turn freed this one's graph on its way.

    The same cut keeps that turn out of it.
    """
    training = story.training
    by_last_turn = story.is_repeated and story.kind is IncidentKind.FREED
    return (
        by_last_turn and bool(training.outdated) and training.needed.isdisjoint(training.outdated)
    )


def _edges(story: Story) -> list[tuple[Node, Node]]:
    branch, needed = _branch(story), story.training.needed
    return [(n, user) for user in story.graph if user in needed for n in user.inputs if n in branch]


def _tops(story: Story) -> list[Node]:
    """The newest results of the old graph, where the branch starts from a variable."""
    require(not rotation.may_have_a_turn(story.training, weights_under(_branch(story))))
    carriers = story.training.carriers
    require(story.training.needed.isdisjoint(carriers))
    require(not any(node.call and node.call.op == "grad" for node in story.graph))
    return carriers


def _offer(
    story: Story, key: str, patch: Patch, names: list[str], kept: set[Node], effect: str = ""
) -> Fix:
    patch = retention.drop_needless(story, patch, kept)
    carriers = listing([code(name) for name in dict.fromkeys(names)])
    return offer(story, key, patch, effect=effect or _effect(story), carriers=carriers)


def _effect(story: Story) -> str:
    return "exact_cut_of_old" if references.falls_behind(story) else "exact_cut"


def _still_shared(story: Story) -> set[Node]:
    return {node for node in story.training.needed if story.is_old(node) and node.last_pass}


@in_some_function
def detach_returned(story: Story, activation: Activation) -> Fix:
    """The function that made the tensor also spoiled its graph, so it is of use to no caller."""
    tree, call = known(activation.place_of(story.turning_call))
    callee = known(activation.bindings.callee(as_kind(call, ast.Call)))
    inner = activation.sites_below(story.turning_call)
    for there, node in map(known, map(story.syntax.at, inner)):
        conditions = (up for up in there.ancestors(node) if isinstance(up, ast.If))
        require(there.function(node) not in map(there.function, conditions))
    returns = [n for n in ast.walk(callee.definition) if isinstance(n, ast.Return)]
    require(inner and len(returns) == 1)
    pairs = paired(known(tree.assigned(call)), known(returns[0].value))
    held = {_node_of(activation, target): part for target, part in pairs}
    parts = [known(held.get(top)) for top in _tops(story)]
    require(all(activation.place_of(top.call) == (tree, call) for top in _tops(story)))
    made = activation.statement_at(tree, call)
    require(made not in losses.feeding_others(story, activation, apart_from=made))
    patch = edits.call_method(Patch(), callee.tree, parts, "detach")
    names = list(map(callee.tree.text, parts))
    return _offer(story, "detach_returned", patch, names, _still_shared(story))


def _node_of(activation: Activation, target: ast.AST) -> Node | None:
    value = activation.bindings.evaluate(target)
    return value.node if isinstance(value, TensorValue) else None


def _detach_for_good(story: Story, activation: Activation) -> tuple[Patch, list[str]]:
    """Detach results that were made before the loop, or in an earlier cell, and are only read."""
    patch, running, nodes = Patch(), activation.running, _tops(story)
    names = [detaching.holder(activation, node) for node in nodes]
    shared = losses.feeding_others(story, activation)
    for node, name in zip(nodes, names, strict=True):
        made = known(activation.statement_of(node.call))
        loops = [loop for loop in activation.loops if not made.is_inside(loop)]
        require(loops or made.tree is not running.tree)
        path = known(flow.path_of(ast.parse(name, mode="eval").body))
        later = activation.statements[made.index + 1 :]
        # A name that the loop gives to each item in turn holds only one of them.
        require(not any(path in statement.access.changes for statement in later))
        readers = [s for s in later if flow.overlap(s.access.reads, [path])]
        first = next(s for s in (*readers, running) if s.tree is running.tree)
        require(not _may_serve_its_own_weights(story, activation, node, later))
        match made.node:
            case ast.Assign([target], value) if (
                made.tree is running.tree
                and flow.path_of(target) == path
                and not shared & {*readers}
            ):
                detaching.detach(patch, made, [value])
            case _:
                top = loops[-1] if loops else _top_level(first)
                start = activation.statement_at(running.tree, top).index
                require(not any(s in shared for s in readers if s.index >= start))
                require(activation.bindings.can_assign(path))
                patch.insert_before(running.tree, top, [f"{name} = {name}.detach()"])
    return patch, names


def _may_serve_its_own_weights(
    story: Story, activation: Activation, node: Node, later: list[Statement]
) -> bool:
    """They go on learning, and other code than this loss can get at the result."""
    training, behind = story.training, weights_under([node])
    updates = (event for event in training.ahead if event.is_step and event.weights)
    if behind.isdisjoint(training.stepped_unseen) and not any(e.may_touch(behind) for e in updates):
        return False
    others = (part for s in later if s not in activation.feeding_running for part in s.parts)
    values = reach.of([*others, _CALL_OF_A_MODULE], activation.bindings).values
    return any(isinstance(value, TensorValue) and value.node is node for value in values)


def _top_level(statement: Statement) -> ast.stmt:
    return next(top for top in statement.tree.root.body if statement.is_inside(top))


@in_some_function
def detach_constant(story: Story, activation: Activation) -> Fix:
    patch, names = _detach_for_good(story, activation)
    return _offer(story, "detach", patch, names, _still_shared(story))


def detach_by_hand(story: Story) -> Fix:
    """An optimizer that has the weights behind it may need the graph for a loss of its own."""
    require(not any(map(story.training.is_in_an_optimizer, weights_under(_tops(story)))))
    carriers = story.results_among({*_tops(story)})
    return offer(story, "detach", effect="exact_cut", carriers=carriers)


@in_some_function
def detach_in_this_loss(story: Story, activation: Activation) -> Fix:
    """Statements that another loss shares stay as they are, and run again for this one."""
    branch, patch, changes = _branch(story), Patch(), Patch()
    require(not any(node.call and node.call.op == "grad" for node in story.graph))
    users = statements_of(activation, (user for _, user in _edges(story)))
    users |= {s for s in activation.feeding_running if _starts_branch(story, s, users)}
    shared = losses.feeding_others(story, activation)
    found = {statement: list(detaching.mentions(statement, branch)) for statement in users}
    require(_cuts_branch(story, activation, found) and not story.training.is_shared(activation))
    if rotation.may_have_a_turn(story.training, weights_under(branch)):
        require(not rotation.may_have_a_phase(story.training, weights_under(branch)))
        require(all(_moves_on(activation, s, use) for s in found for use, _ in found[s]))
    # What a helper is handed is for its caller to detach: another caller may need the graph.
    roots = {known(flow.holder_of(use))[0] for mentions in found.values() for use, _ in mentions}
    require(activation is story.activations[-1] or roots.isdisjoint(activation.parameters))
    for statement, mentions in found.items():
        uses = [reference for reference, _ in mentions]
        detaching.detach(changes if statement in shared else patch, statement, uses)
    names = sorted(s.tree.text(reference) for s in found for reference, _ in found[s])
    if not changes:
        return _offer(story, "detach_here", patch, names, _still_shared(story))
    again = repetition(story, activation, {s for s in found if s in shared and found[s]})
    require(not again.reaches_a_later_loss(story))
    # With weights that have moved since, the copies would give other values.
    moved = filter(story.training.used_old_weights, story.graph)
    require(not any(activation.statement_of(node.call) in again.statements for node in moved))
    kept = {
        n for n in _still_shared(story) if activation.statement_of(n.call) not in again.statements
    }
    require(not any(map(story.training.is_freed, kept)))
    effect = ""
    if again.draws_anew(story):
        with suppress(UnsureError):
            return own_weights_only(story)
        effect = "cut_with_new_noise"
    return _offer(story, "second_forward", again.apply(patch, changes), names, kept, effect)


def _moves_on(activation: Activation, statement: Statement, use: ast.expr) -> bool:
    """In another optimizer's turn it is another tensor, as each agent's view of the others is."""
    loop = next(iter(activation.loops), None)
    if not (loop and statement.is_inside(loop)):
        return False
    turn = accesses.of(activation.bindings, getattr(loop, "target", loop), *loop.body).binds
    return bool(flow.overlap(flow.access([use]).reads, turn))


def _starts_branch(story: Story, statement: Statement, users: set[Statement]) -> bool:
    """It computes on from the old result, towards a user that has no name for its part of it."""
    branch = story.training.doomed - story.training.needed
    is_nameless = any(not list(detaching.mentions(user, branch)) for user in users)
    return is_nameless and bool(
        list(detaching.mentions(statement, set(story.training.carriers) & branch))
    )


def _cuts_branch(
    story: Story, activation: Activation, found: dict[Statement, list[tuple[ast.expr, Node]]]
) -> bool:
    """Whether backward then reaches no broken node, and still reaches all that it needs."""
    training = story.training
    reached, seen = list(story.roots), set(story.roots)
    for node in reached:
        statement = activation.statement_of(node.call)
        named = [named for _, named in found.get(statement, ())] if statement else []
        for source in node.inputs:
            # In a loop, a variable has held each result of the expression that it holds one of.
            is_cut = any(story.is_alike(source, n) for n in named)
            if is_cut and source in training.needed:
                return False
            if not is_cut and source not in seen:
                seen.add(source)
                reached.append(source)
    return seen.isdisjoint(training.broken - training.needed)


def limit_inputs(story: Story, patch: Patch) -> Patch:
    """Give the failing backward `inputs=`, so that it fills only its own optimizer's `.grad`."""
    training, (tree, call) = story.training, retention.engine_call(story, story.backward_call)
    require(training.steps and story.activations[0].current is call and training.can_be_limited)
    require(not (_starves_a_later_step(story) or losses.may_train_more_in_another_branch(story)))
    # If another line spoiled the graph, it does so in the phase that needs all of it too.
    others = training.reached - known(training.wanted)
    require(story.is_repeated or not rotation.may_have_a_phase(training, others))
    inputs = weights.owned_by(training)
    return edits.set_keyword(patch, tree, call, "inputs", inputs)


def _starves_a_later_step(story: Story) -> bool:
    """With `inputs=`, as a trunk's that comes after a loop over the losses of its heads."""
    training, feeding = story.training, story.activations[0].feeding_running
    held = (nodes_in(value) for statement in feeding for _, value in statement.references())
    # The same line also runs backward for the other losses of the loop.
    reached = training.reached.union(*map(weights_under, held if story.is_repeated else ()))
    return training.uses_grads(training.in_this_turn, reached - known(training.wanted))


def own_weights_only(story: Story) -> Fix:
    _branch(story)
    # In a helper that several losses share, the others must not need more than their own weights.
    require(not story.training.leaks or not story.is_repeated)
    patch = limit_inputs(story, Patch())
    return offer(story, "own_weights_only", patch, effect=_effect(story))
