"""Taking the gradient of an old term of the loss while its weights are still those that made it."""

import ast

from gradwatch.diagnose.evidence import losses
from gradwatch.diagnose.evidence.activations import Activation, Statement
from gradwatch.diagnose.evidence.schedule import Weights
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.evidence.training import weights_under
from gradwatch.diagnose.evidence.values import descendants, has_role
from gradwatch.diagnose.fixes import weights
from gradwatch.diagnose.fixes.fix import Fix, offer
from gradwatch.diagnose.fixes.ranking import in_some_function
from gradwatch.diagnose.source import flow
from gradwatch.diagnose.source.patch import Patch, indentation_step, known, only, require
from gradwatch.trace import graphs
from gradwatch.trace.model import Node
from gradwatch.trace.variables import Role, TensorValue
from gradwatch.wording import code, say


def _oldest_term(story: Story) -> Node:
    """The one old number that the loss is built on. A loop may make one of them in each turn."""
    terms = story.training.carriers
    require(terms and all(term.shape in ((), (1,)) for term in terms))
    require(all(story.is_same_route(term.call, terms[0].call) for term in terms))
    return terms[0]


def _variable(story: Story, activation: Activation, statement: Statement, term: Node) -> str:
    """The expression that holds the term just after the statement."""
    name, bindings = _result_of(activation, statement, term), activation.bindings
    held = bindings.at((name,)) if name else None
    results = descendants([(path, bindings.at(path)) for path in sorted(statement.access.changes)])
    places = [path for path, value in results if getattr(value, "node", None) is term]
    # The variable may have moved on to another tensor, as in a loop that makes many terms.
    has_moved_on = len(story.training.carriers) > 1 or not places
    is_made_here = story.syntax.of(term.call) == activation.place_of(term.call)
    is_tensor = is_made_here or isinstance(held, TensorValue)
    if name and is_tensor and (has_moved_on or getattr(held, "node", None) is term):
        return name
    # It is one of several results, as in a dict of losses, or an attribute that a method sets.
    path = only(
        flow.overlap(places, (p for s in activation.feeding_running for p in s.access.reads))
    )
    require(bindings.can_assign(path) and all(map(statement.is_inside, activation.loops)))
    require(not (has_moved_on and path[1:]))
    return "".join(path)


def _result_of(activation: Activation, statement: Statement, term: Node) -> str | None:
    """Where the statement puts the result of the expression during which the term was made."""
    tree, made = known(activation.place_of(term.call))
    match statement.node:
        case ast.AugAssign(target) if made is statement.node:
            return tree.text(target)
        case ast.Assign([target], value) if value is made and flow.holder_of(target):
            return tree.text(target)
        case ast.Expr(ast.Call(ast.Attribute(holder, "append"), [value])) if value is made:
            return f"{tree.text(holder)}[-1]"
    return None


def _require_plain(story: Story, activation: Activation, trained: Weights) -> None:
    """A weight's hook would run twice, and the new term must be a real number."""
    bindings = activation.bindings
    tensors = (one for _, one in bindings.everything() if isinstance(one, TensorValue))
    require(not any(one.has_hooks and one.leaf in trained for one in tensors))
    require(story.training.can_be_limited and not any(w.dtype.is_complex for w in trained))
    require(not any(bindings.at((name,)) for name in ("sum", "zip", "list")))


@in_some_function
def gradient_first(story: Story, activation: Activation) -> Fix:
    """The term is swapped for one with the same value and gradient, whose graph saves no weight."""
    term, tree = _oldest_term(story), activation.tree
    require(
        story.write and not (story.is_repeated or known(story.incident.backward).run.create_graph)
    )
    torch = known(story.name_for_torch(tree))
    statement = known(activation.statement_of(term.call))
    require(statement.tree is tree and statement is not activation.running)
    require(statement is not activation.statement_of(story.turning_call))
    name, behind = _variable(story, activation, statement, term), graphs.reachable([term])
    hits = (hit for node in behind for save in node.saves for hit in save.hits)
    is_running_sum = name in map("".join, statement.access.reads)
    require(is_running_sum or all(hit.write.call.time > known(term.call).time for hit in hits))

    listed, grads, slope = map(activation.unused_name, ("weights", "grads", "slope"))
    is_shared = _has_other_user(story, activation, [node for node in behind if node.saves])
    retain = ", retain_graph=True" if is_shared else ""
    scaled, unscale = name, ""
    if scaler := _scaler(story, activation):  # or small gradients would vanish in half precision
        scaled, unscale = f"{scaler}.scale({name})", f" / {scaler}.get_scale()"
    trained = _weights(story, activation, statement, term)
    _require_plain(story, activation, trained)
    unused, check = "", ""
    if not trained <= weights_under([term]) or _may_skip_layers(story, behind):
        unused, check = ", allow_unused=True", " if g is not None"
    lines = [
        f"# {say('fix.gradient_first.comment', name=name)}",
        f"{listed} = {weights.list_of(activation, trained)}",
        f"{grads} = {torch}.autograd.grad({scaled}, {listed}{retain}{unused})",
        f"{slope} = sum(((w - w.detach()) * g).sum() for w, g in zip({listed}, {grads}){check})",
        f"{name} = {name}.detach() + {slope}{unscale}",
    ]
    around = tree.ancestors(activation.running.node)
    if any(isinstance(up, ast.If) and not statement.is_inside(up) for up in around):
        # Where backward is optional, so is the graph: the same code may run for evaluation.
        lines = [f"if {name}.requires_grad:", *(indentation_step(tree) + line for line in lines)]
    patch = Patch().insert_after(tree, _outside_with(story, activation, statement), lines)
    effect = "gradient_first_scaled" if scaler else None
    return offer(
        story, "gradient_first", patch, keeps_result=not scaler, effect=effect, carrier=code(name)
    )


def _weights(story: Story, activation: Activation, statement: Statement, term: Node) -> Weights:
    """All that this loss trains, since another step's term may reach others than this one does."""
    training, behind = story.training, weights_under([term])
    if not (training.steps and training.wanted and behind & training.wanted):
        return behind
    is_own = statement not in losses.feeding_others(story, activation)
    is_rest_used = training.uses_grads(training.ahead, behind - training.wanted)
    return training.wanted if is_own and not is_rest_used else training.wanted | behind


def _may_skip_layers(story: Story, nodes: list[Node]) -> bool:
    """A weight was used under a condition."""
    calls = {node.call for node in nodes if node.call and any(n.leaf for n in node.inputs)}
    sites = {site for call in calls for site in story.sites.user_stack(call)}
    places = filter(None, map(story.syntax.at, sites))
    return any(isinstance(up, ast.If | ast.IfExp) for tree, n in places for up in tree.ancestors(n))


def _outside_with(story: Story, activation: Activation, statement: Statement) -> ast.stmt:
    """A backward pass does not belong under `autocast`."""
    later = list(filter(None, (activation.running, activation.statement_of(story.turning_call))))
    node = statement.node
    while isinstance(block := activation.tree.parents[node], ast.With):
        following = activation.inside(block)[-1].index + 1
        readers = activation.statements[statement.index + 1 : following]
        if any(
            s in later or flow.overlap(s.access.reads, statement.access.changes) for s in readers
        ):
            break
        node = block
    return node


def _has_other_user(story: Story, activation: Activation, nodes: list[Node]) -> bool:
    feeding = losses.feeding_others(story, activation)
    return any(
        story.training.earlier_pass(node)
        or node in story.training.fresh_nodes
        or activation.statement_of(node.call) in feeding
        for node in nodes
    )


def _scaler(story: Story, activation: Activation) -> str | None:
    read = (value for s in story.activations[0].feeding_running for _, value in s.references())
    used = [value for value in read if has_role(value, Role.SCALER)]
    names = ("".join(path) for path, value in activation.bindings.everything() if value in used)
    return known(next(names, None)) if used else None
