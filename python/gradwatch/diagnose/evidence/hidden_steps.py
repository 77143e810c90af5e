"""Steps that the code ahead may take by a way that `schedule` cannot follow, as through a hook."""

import ast
from collections.abc import Iterator

from gradwatch.diagnose.evidence import reach, schedule
from gradwatch.diagnose.evidence.reach import Reach
from gradwatch.diagnose.evidence.scene import Scene
from gradwatch.diagnose.evidence.schedule import Act, Event, Weights
from gradwatch.diagnose.evidence.values import has_role, weights_of
from gradwatch.diagnose.source import flow
from gradwatch.trace.model import Memory
from gradwatch.trace.variables import Function, Instance, Role

_STORED_STEP = Role.LIBRARY_FUNCTION, "step"


def stepped_weights(scene: Scene, ahead: list[Event]) -> Weights:
    """Those of each optimizer within reach that has no step in sight, if some `step` is unclear.

    Without such a `step` the optimizer is merely unused, as a target network's often is.
    """
    running = {frame.code for frame in scene.incident.frames}
    unfinished = (s for one in scene.activations for s in one.whole(one.unfinished))
    events = [*ahead, *(event for statement in unfinished for event in statement.events)]
    steps = [step for step in schedule.of_kind(events, Act.STEP) if step.weights]
    clear = {getattr(step.node, "func", None) for step in steps}
    found = set[Memory]()
    for one in scene.activations:
        within = reach.of(one.unfinished, one.bindings, apart_from=running)
        functions = (v for v in within.values if isinstance(v, Function) and v.code not in running)
        definitions = filter(None, (scene.syntax.definition(f.code) for f in functions))
        code = [*one.unfinished, *(definition for _, definition in definitions)]
        if _has_stored_step(within) or not clear.issuperset(_mentions_of_step(code, within)):
            found.update(*(weights_of(v) for v in within.values if has_role(v, Role.OPTIMIZER)))
    return frozenset(found).difference(*(step.weights or () for step in steps))


def _has_stored_step(within: Reach) -> bool:
    return any(isinstance(v, Instance) and (v.role, v.name) == _STORED_STEP for v in within.values)


def _mentions_of_step(code: list[ast.stmt], within: Reach) -> Iterator[ast.AST]:
    """Apart from those of a schedule or an environment."""
    for node in (part for whole in code for part in ast.walk(whole)):
        match node:
            case ast.Call(ast.Name("getattr"), [_, ast.Constant("step")]):
                yield node
            case ast.Attribute(owner, "step", ast.Load()):
                owners = within.by_name.get((flow.path_of(owner) or ("",))[-1])
                if not owners or any(has_role(one, Role.OPTIMIZER, Role.SCALER) for one in owners):
                    yield node
