"""Whether a gradient is itself a term of the loss. Then it needs a graph of its own."""

import ast
from collections.abc import Callable, Iterator

from gradwatch.diagnose.evidence import accesses, recounts, schedule
from gradwatch.diagnose.evidence.activations import Statement
from gradwatch.diagnose.evidence.piles import are_only_summed
from gradwatch.diagnose.evidence.recounts import TwoPasses
from gradwatch.diagnose.evidence.schedule import Act, Event
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.evidence.values import is_model, weights_of
from gradwatch.diagnose.source import flow
from gradwatch.diagnose.source.flow import Path
from gradwatch.trace import graphs
from gradwatch.trace.model import Call, Node

CUTTING = ("detach", "detach_", "data", "item", "numpy", "tolist", "tensor", "no_grad")


def reads_of_grad(story: Story) -> list[Event]:
    """Those that went into a tensor with no graph, which was then added to the failing loss.

    To add a constant does nothing, so it cannot have been meant as one.
    """
    if (two := recounts.two_passes(story)) is None:
        return []
    sources = {
        node for term in recounts.terms(story) for node in _behind_constant(story, two, term)
    }
    return [read for read in two.gradient_reads if read.node in sources]


def _behind_constant(story: Story, two: TwoPasses, term: Node) -> Iterator[ast.AST]:
    """The places of the events that feed a constant which this node adds."""
    here, arguments = two.here, term.call.arguments if term.call else ()
    place = here.place_of(term.call)
    is_stack = term.name.startswith("StackBackward") and term.shape != (len(term.inputs),)
    if not place or not (is_stack or _adds_a_constant(term)):
        return
    tree, operand = place
    match operand, term.inputs[0].call:
        case ast.BinOp(left, _, right) | ast.AugAssign(left, _, right), made if made:
            operand = right if arguments[0] in made.results else left
        case _ if story.has_new_forward:
            return  # among all that a call is given, the gradient may be in that model's input
    reads = accesses.of(here.bindings, operand).reads
    for statement in here.feeding(here.statement_at(*place), reads)[:-1]:
        yield from (event.node for event in statement.events)
    yield from (event.node for event in schedule.events_in(tree, [operand], here.bindings.copy()))


def way_into_a_loss(story: Story, call: Call | None) -> list[Statement]:
    """The statements by which that call's result goes on into one, with nothing to cut it off."""
    for here in story.activations:
        if (place := here.place_of(call)) is None:
            continue
        taking = here.statement_at(*place)
        tree, own = place
        around = {own, *tree.ancestors(own)}.intersection(taking.walk())
        if any(_cuts(taking, node, around.__contains__) for node in around - {own}):
            return []
        within = {event.node for event in schedule.events_in(tree, [own], here.bindings.copy())}
        passes = {event.node for event in schedule.of_kind(taking.events, Act.BACKWARD)}
        if taking is here.running and passes - within:  # as in `descend(loss_of(x))`
            return [taking]
        way = _passing_on(here.statements[taking.index + 1 :], taking.access.changes)
        for loss in (one for one in way if schedule.of_kind(one.events, Act.BACKWARD)):
            if loss.index >= here.running.index and taking in (feeding := here.feeding(loss)):
                return [taking, *(one for one in way if one in feeding)]
        if not any(map(_hands_out, (taking, *way))):
            return []
    return []


def gradients_beside(story: Story, way: list[Statement]) -> list[Statement]:
    """The other calls of `autograd.grad` whose results join that way, as in a PDE's residual."""
    found = []
    for here in (one for one in story.activations if way and way[-1] in one.statements):
        for taking in here.feeding(way[-1]):
            calls = schedule.of_kind(taking.events, Act.GRAD)
            is_cut = any(getattr(node, "attr", None) in CUTTING for node in taking.walk())
            is_for_weights = any(_is_for_weights(story, call) for call in calls)
            if calls and taking not in way and not (is_cut or is_for_weights):
                onward = _passing_on(here.statements[taking.index + 1 :], taking.access.changes)
                found += [taking] if way[-1] in onward else []
    return found


def _is_for_weights(story: Story, grad: Event) -> bool:
    """Such a gradient mostly serves to balance losses, and is meant as a constant."""
    after_outputs = [*ast.iter_child_nodes(grad.node)][2:]
    inputs = (value for part in after_outputs for value in grad.bindings.within(part))
    return any(map(story.training.is_in_an_optimizer, frozenset().union(*map(weights_of, inputs))))


def is_a_term(story: Story, call: Call | None) -> bool:
    """That gradient is added into the loss. A factor or a perturbation is meant as a constant."""
    way = way_into_a_loss(story, call)
    sums = (
        node
        for node in story.graph
        if _adds_a_constant(node)
        and any(here.statement_of(node.call) in way for here in story.activations)
    )
    onward = (story.leading_to([one]) - {one} for one in sums)
    return any(are_only_summed(way) and not any(map(graphs.uses_parameter, way)) for way in onward)


def _adds_a_constant(node: Node) -> bool:
    arguments = node.call.arguments if node.call else ()
    are_two_tensors = len(arguments) == 2 and all(arguments)
    is_sum = node.name.startswith(("AddBackward", "SubBackward"))
    return is_sum and are_two_tensors and len(node.inputs) == 1


def _hands_out(statement: Statement) -> bool:
    """Its result outlives the function: as its value, in an object, or in a backward."""
    returns = any(isinstance(node, ast.Return) for node in statement.walk())
    is_kept = any(path[1:] for path in statement.access.changes)
    return returns or is_kept or bool(schedule.of_kind(statement.events, Act.BACKWARD))


def _passing_on(statements: list[Statement], start: set[Path]) -> list[Statement]:
    """Those that take these variables' values on with their graph."""
    found, results = [], set(start)

    def carries(value: ast.AST) -> bool:
        return bool(flow.overlap(flow.access([value]).reads, results))

    for one in statements:
        cuts = (node for node in one.walk() if _cuts(one, node, carries))
        cut = {part for node in cuts for part in ast.walk(node)}
        uses = (node for node in one.walk() if flow.is_within(flow.path_of(node) or (), results))
        if flow.overlap(one.access.reads, results) and not (cut and cut.issuperset(uses)):
            found.append(one)
            results |= one.access.changes
        else:
            results -= one.access.binds
    return found


def _cuts(statement: Statement, node: ast.AST, carries: Callable[[ast.AST], bool]) -> bool:
    """What goes into a model counts too: it is a perturbation, and meant as a constant."""
    if not isinstance(node, ast.Call):
        return isinstance(node, ast.Attribute) and node.attr in CUTTING
    if is_model(statement.bindings.evaluate(node.func)):
        return True
    if (callee := statement.bindings.callee(node)) is None:
        return False
    given: set[Path] = {(name,) for name, value in callee.passed.items() if carries(value)}
    body = [
        Statement(callee.tree, one, 0, callee.bindings, False) for one in callee.definition.body
    ]
    return bool(given) and not any(map(_hands_out, _passing_on(body, given)))
