"""What a refused write to a leaf was for: to set a weight, or to go on computing with it."""

import ast
from collections.abc import Iterator
from itertools import chain
from math import prod

from gradwatch.diagnose.evidence import schedule
from gradwatch.diagnose.evidence.activations import Activation, Statement
from gradwatch.diagnose.evidence.aliasing import written_name
from gradwatch.diagnose.evidence.schedule import Act
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.evidence.turns import runs_a_model
from gradwatch.diagnose.evidence.values import has_role, nodes_in, weights_of
from gradwatch.diagnose.source import flow, syntax
from gradwatch.diagnose.source.patch import known
from gradwatch.trace.model import CONSTRAINING_OPS, Memory
from gradwatch.trace.variables import Role, TensorValue

_BRANCHING = ast.If | ast.IfExp | ast.For | ast.While | ast.Try | ast.Match
_SETTING = ("add_", "sub_", "mul_", "copy_", "fill_", "zero_", "normal_", "uniform_", "clamp_")


def sets_a_weight(story: Story) -> bool:
    """Whether the write updates or initialises the leaf, and is no part of a forward pass."""
    write = story.write
    if write is None or write.target is None:
        return True
    target = write.target
    if write.call.scope:
        return _averages_a_follower(story)
    if target.operands_need_grad and has_second_name(story):
        return False
    is_arithmetic = target.same_out_of_place or target.from_itself
    is_computing = _is_in_a_computation if is_arithmetic else _is_first_step_of_a_helper
    if not target.has_grad and is_computing(story):
        return False
    is_trained = target.has_grad or target.parameter or target.from_itself or is_optimized(story)
    if is_trained or target.operands_need_grad:
        return is_trained
    return not (target.same_out_of_place and _may_be_a_result_next_time(story))


def _may_be_a_result_next_time(story: Story) -> bool:
    """As a loss is that began as a placeholder. `no_grad` would hide the write from its graph."""
    maker, found = known(story.write).memory.maker, written_name(story)
    here = next(iter(story.activations), None)
    if not (maker and found and here and (made := here.statement_of(maker))):
        return False
    places = filter(None, map(story.syntax.at, here.sites_below(maker)))
    making = (made.node, *(tree.function(node) for tree, node in places))
    is_chosen = any(isinstance(node, _BRANCHING) for one in making for node in ast.walk(one))
    later = (node for one in here.between(made, here.running) for node in one.walk())
    computed = (n for n in later if isinstance(n, ast.Assign) and not syntax.is_reference(n.value))
    is_rebound = any((found[2].id,) in flow.access([one]).binds for one in computed)
    is_a_number = prod(known(story.write).memory.shape) <= 1
    return bool(maker.scope) or is_rebound or (is_chosen and is_a_number)


def _averages_a_follower(story: Story) -> bool:
    """The write keeps a part of a weight that no optimizer has, as a momentum encoder's does."""
    write, training = known(story.write), story.training
    target, found = known(write.target), story.syntax.of(write.call)
    is_left_out = training.optimizers and not training.is_in_an_optimizer(write.memory)
    if not (found and target.parameter and is_left_out):
        return False
    tree, call = found
    is_chained = isinstance(tree.parents[call], ast.Attribute)
    is_scaled = write.op == "mul_" and is_chained and not target.operands_need_grad
    is_blended = write.op == "lerp_" or (write.op == "copy_" and target.from_itself)
    is_alone = isinstance(tree.statement(call), ast.Expr) and not target.from_other_shapes
    is_plain = all(
        _mixes_in_only_a_twin(one.running, write.memory) for one in story.activations[:1]
    )
    return is_alone and (is_scaled or is_blended) and is_plain


def _mixes_in_only_a_twin(statement: Statement, weight: Memory) -> bool:
    """Nothing else that it reads has a graph, or would get one."""
    parents, others = statement.tree.parents, set[Memory]()
    for reference, value in statement.references():
        if isinstance(value, TensorValue):
            if value.node and getattr(parents[reference], "attr", None) not in ("detach", "data"):
                return False
            others |= weights_of(value) - {weight}
    runs_code = statement.calls_users_code or runs_a_model(statement)
    return [other.shape for other in others] in ([], [weight.shape]) and not runs_code


def only_sets_a_leaf(here: Activation, statement: ast.stmt) -> bool:
    """PyTorch would refuse this write too, and nothing that it reads has a graph."""
    match statement:
        case ast.AugAssign(ast.Subscript(target) | target) | ast.Assign([ast.Subscript(target)]):
            pass
        case ast.Expr(ast.Call(ast.Attribute(target, op))) if op in _SETTING:
            pass
        case _:
            return False
    written = here.bindings.evaluate(target)
    if not (isinstance(written, TensorValue) and written.leaf):
        return False
    whole = Statement(here.tree, statement, 0, here.bindings, False)
    values = [value for _, value in whole.references() if isinstance(value, TensorValue)]
    is_plain = all(value is written or not (value.node or value.leaf) for value in values)
    takes_gradients = schedule.of_kind(whole.events, Act.BACKWARD, Act.GRAD)
    return is_plain and not (whole.calls_users_code or runs_a_model(whole) or takes_gradients)


def passes_on_trained_values(story: Story) -> bool:
    """As a hypernetwork's are, ahead of each turn's backward. A copy of a twin only follows it."""
    write = story.write
    if not (write and write.target):
        return False
    is_pasted = write.op == "__setitem__" and not write.target.parameter
    is_following = not (write.target.from_other_shapes or write.op in ("mul_", "div_") or is_pasted)
    trained = (weight.address for weight in _optimized(story))
    if is_following or write.target.other_leaves.isdisjoint(trained):
        return False
    return any(
        schedule.of_kind(one.events, Act.BACKWARD)
        for here in story.activations
        for one in here.statements[here.running.index :]
        if _is_in_the_same_turn(here, one)
    )


def _is_in_the_same_turn(here: Activation, later: Statement) -> bool:
    """A whole loop that follows is a training, and the write was its start."""
    if here.loops:
        return later.is_inside(here.loops[-1])
    return not any(isinstance(node, ast.For | ast.While) for node in later.walk())


def constrains_a_weight(story: Story) -> bool:
    """A statement does nothing else. In a forward pass that can do, if it runs once in a step."""
    write = known(story.write)
    target, (tree, call) = known(write.target), known(story.syntax.of(write.call))
    is_alone = isinstance(tree.parents[call], ast.Expr) and not target.from_other_shapes
    return is_alone and target.parameter and write.op in CONSTRAINING_OPS


def has_second_name(story: Story) -> bool:
    """The leaf or a part of it was put under another name, as in `out = bias`."""
    if (found := written_name(story)) is None:
        return False
    tree, _, name = found
    assignments = (n for n in ast.walk(tree.function(name)) if isinstance(n, ast.Assign))
    values = (n.value for n in assignments if tree.text(n.targets[0]) == name.id)
    return any(syntax.is_reference(one) or isinstance(one, ast.Subscript) for one in values)


def _is_in_a_computation(story: Story) -> bool:
    if _is_given_to_a_helper(story):
        return True
    if (found := written_name(story)) is None:
        return False
    tree, write, name = found
    is_read_on = syntax.is_read_after(tree, write, name.id)
    return is_read_on and (has_second_name(story) or _is_simulated(story))


def _is_first_step_of_a_helper(story: Story) -> bool:
    """It goes on to compute from what it has filled in. One that initialises just hands it back."""
    found = written_name(story)
    if found is None or known(known(story.write).target).parameter or not is_argument(story):
        return False
    tree, write, name = found
    statements = story.activations[0].statements
    if any(_is_for_training(one, use) for one in statements for use, _ in one.references()):
        return False
    is_read_on = syntax.is_read_after(tree, write, name.id, skipping=ast.Return)
    return is_read_on and _is_given_to_a_helper(story)


def is_argument(story: Story) -> bool:
    """The written name is one of its function's parameters, and stands for the whole leaf."""
    found, here = written_name(story), next(iter(story.activations), None)
    if not (found and here and found[2].id in here.parameters):
        return False
    return known(story.write).memory in weights_of(here.bindings.evaluate(found[2]))


def shares_a_helper_with_results(story: Story) -> bool:
    """Its caller also hands that helper a computed tensor, whose write autograd must see."""
    found = written_name(story)
    if not (found and story.activations[1:] and is_argument(story)):
        return False
    here, caller = story.activations[:2]
    calls = ((call, seen) for one in caller.statements for _, call, seen in one.bound_calls())
    for call, seen in calls:
        callee = seen.callee(call) if call is not caller.current else None
        if callee and callee.definition is here.home and found[2].id in callee.passed:
            given = callee.passed[found[2].id]
            if not syntax.is_reference(given) or nodes_in(seen.evaluate(given)):
                return True
    return False


def _is_given_to_a_helper(story: Story) -> bool:
    """One that trains nothing and whose result is used, as one that normalises an image."""
    if len(story.activations) < 2:
        return False
    here, caller = story.activations[:2]
    if not here.is_called_for_result(caller) or any(
        statement.events for statement in here.statements
    ):
        return False
    arguments = (here.bindings.at((name,)) for name in here.parameters)
    return any(known(story.write).memory in weights_of(one) for one in arguments)


def _is_simulated(story: Story) -> bool:
    """A loop that trains nothing computes each value of it from the last."""
    here, target = next(iter(story.activations), None), known(known(story.write).target)
    if not (here and here.loops and target.from_itself):
        return False
    events = here.events_inside(here.loops[0])
    is_for_others = story.training.optimizers and not (target.parameter or is_optimized(story))
    is_force = target.through_a_gradient and is_for_others
    return all(is_force and event.act is Act.GRAD for event in events)


def is_optimized(story: Story) -> bool:
    return known(story.write).memory in _optimized(story)


def _optimized(story: Story) -> Iterator[Memory]:
    """An optimizer has them, or the code goes on to give them to one or to read their gradients."""
    yield from chain(*story.training.optimizers)
    for statement in (one for here in story.activations for one in here.statements):
        for reference, value in statement.references():
            if (weights := weights_of(value)) and _is_for_training(statement, reference):
                yield from weights


def _is_for_training(statement: Statement, reference: ast.expr) -> bool:
    tree = statement.tree
    if getattr(tree.parents[reference], "attr", None) == "grad":
        return True
    for call in (up for up in tree.ancestors(reference) if isinstance(up, ast.Call)):
        called = statement.bindings.evaluate(call.func)
        owner = statement.bindings.evaluate(getattr(call.func, "value", None))
        package = getattr(owner, "name", None) or tree.text(call.func).rpartition(".")[0]
        if has_role(called, Role.OPTIMIZER_CLASS) or package == "torch.optim":
            return True
    return False
