"""What a node's changed saves did to its gradient."""

from dataclasses import replace

from gradwatch.record import watches
from gradwatch.record.saves import graph
from gradwatch.record.saves.live import LiveSave
from gradwatch.record.silent import measuring, trial
from gradwatch.record.silent.measuring import Changed, Measurement
from gradwatch.record.silent.repeatable import is_repeatable
from gradwatch.record.torch.nodes import Gradients, RealNode
from gradwatch.trace.harm import Harm, Size, Unmeasured
from gradwatch.trace.model import REBIND_OP, Node

_NORMALISING = ("copy_", "div_", REBIND_OP)


def judge(
    node: Node,
    real: RealNode,
    grads: Gradients,
    saves: list[LiveSave],
    time: int,
    may_vary: bool,
    has_run: bool,
) -> dict[LiveSave, Harm]:
    """The saves that made the gradient wrong."""
    tried = trial.past_zeros(grads) if saves and may_vary else grads

    def could_matter(one: LiveSave) -> bool:
        """It decides where no copy can."""
        return has_run or trial.depends_on(real, tried, one.save)

    uncopied = [one for one in saves if not one.copy and could_matter(one)]
    copied = {one: Changed(one.storage(), one.save.region, one.copy) for one in saves if one.copy}
    measured = None
    if copied and not uncopied and is_repeatable(real, node, has_run):
        measured = measuring.measure(real, tried, list(copied.values()))
    if measured is None:
        why = uncopied[0].why_uncopied if uncopied else None
        suspects = [one for one in saves if one in uncopied or (one.copy and could_matter(one))]
        return {one: unmeasured(one, node, why) for one in suspects}
    pairs = zip(copied, measured, strict=True)
    harms = {one: _harm(real, found, time) for one, found in pairs if found}
    if not harms or (tried is grads and measuring.are_finite(grads)):
        return harms
    # The sizes are those of stand-in gradients.
    why = Unmeasured.NOT_FINITE if tried is grads else Unmeasured.SECOND_ORDER
    return {
        one: replace(harm, first=None, worst=None, latest=None, unmeasured=why)
        for one, harm in harms.items()
    }


def unmeasured(one: LiveSave, node: Node | None, why: Unmeasured | None = None) -> Harm:
    harm = Harm(unmeasured=why or one.why_uncopied, spoiled=tuple(node.inputs) if node else ())
    if not one.copy:
        return harm
    writes = [hit.write for hit in one.save.hits if hit.changed is not False]
    is_restoring = len(writes) > 1 or all(write.op in _NORMALISING for write in writes)
    is_no_step = is_restoring and not any(write.call.step for write in writes)
    changed = Changed(one.storage(), one.save.region, one.copy)
    is_rounding = measuring.is_only_rounded(changed, is_no_step)
    return replace(harm, unmeasured=why or Unmeasured.UNREPEATABLE, is_rounding=is_rounding)


def is_excused(one: LiveSave) -> bool:
    """Whatever a recomputation makes of it is only a note."""
    ignores = watches.audience()[0].excuses.ignores
    return all(ignores(hit.write) for hit in one.save.hits) or unmeasured(one, None).is_rounding


def _harm(real: RealNode, found: Measurement, time: int) -> Harm:
    size, edges = Size(time, found.error), real.next_functions
    spoiled = filter(None, (graph.record_of(edges[edge][0]) for edge in found.edges))
    return Harm(size, size, size, None, found.is_rounding, tuple(spoiled), found.error)
