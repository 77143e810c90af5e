"""Which statements also serve another loss than the failing one, so that a cut would harm it."""

import ast
from collections.abc import Iterator

from gradwatch.diagnose.evidence import schedule
from gradwatch.diagnose.evidence.activations import Activation, Statement
from gradwatch.diagnose.evidence.bindings import nodes_in
from gradwatch.diagnose.evidence.scene import Scene
from gradwatch.diagnose.evidence.schedule import Act
from gradwatch.diagnose.source import flow
from gradwatch.diagnose.source.flow import Path
from gradwatch.diagnose.source.syntax import paired
from gradwatch.trace import graphs


def passes_in(statement: Statement) -> int:
    return len(schedule.of_kind(statement.events, Act.BACKWARD, Act.GRAD))


def feeding_others(scene: Scene, activation: Activation) -> set[Statement]:
    """The statements whose results reach another backward, here or in a caller."""
    others = (s for s in activation.statements if passes_in(s) > (s is activation.running))
    here = {statement for other in others for statement in activation.feeding(other)}
    return here | feeding_callers(scene, activation)


def feeding_callers(scene: Scene, activation: Activation) -> set[Statement]:
    """Those whose results reach a caller's loss: in an attribute or an item, or by `return`."""
    callers, found = scene.callers_of(activation), set[Statement]()
    for caller in callers:
        feeding = feeding_others(scene, caller)
        reads = {path for s in feeding - {caller.running} for path in s.access.reads}
        held = (node for path in reads for node in nodes_in(caller.bindings.nearest(path)))
        makers = (activation.statement_of(node.call) for node in graphs.reachable(held))
        found.update(filter(None, makers))
        if caller is callers[0] and caller.running in feeding:
            for statement, part in _returned(activation, caller, reads):
                found.update(activation.feeding(statement, activation.bindings.access(part).reads))
    return found


def _returned(
    activation: Activation, caller: Activation, reads: set[Path]
) -> Iterator[tuple[Statement, ast.expr]]:
    """The parts of the function's result that its caller reads, or returns in its turn."""
    target = caller.tree.assigned(caller.current) or caller.running.node
    for statement in activation.statements:
        for node in statement.walk():
            if isinstance(node, ast.Return) and node.value:
                for receiver, part in paired(target, node.value):
                    is_read = flow.overlap(flow.access([receiver]).changes, reads)
                    if is_read or isinstance(receiver, ast.Return):
                        yield statement, part
