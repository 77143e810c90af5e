"""Which weights a loss is meant to train, and which part of its graph can no longer run."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from itertools import chain, takewhile
from typing import NamedTuple

from gradwatch.diagnose.evidence import hidden_steps, schedule
from gradwatch.diagnose.evidence.activations import Activation, Statement
from gradwatch.diagnose.evidence.scene import Handover, Scene
from gradwatch.diagnose.evidence.schedule import Act, Event, Weights
from gradwatch.diagnose.evidence.values import has_role, nodes_in, weights_of
from gradwatch.diagnose.source.patch import known
from gradwatch.trace import graphs
from gradwatch.trace.model import REENTRANT_CHECKPOINT_OP, IncidentKind, Memory, Node, Pass, Write
from gradwatch.trace.variables import Role, Value

_DISTANCES = ("SubBackward", "DistBackward", "MseLoss", "SmoothL1Loss", "HuberLoss")


def weights_under(nodes: Iterable[Node]) -> Weights:
    return frozenset(node.leaf for node in graphs.reachable(nodes) if node.leaf)


class Leak(NamedTuple):
    """A backward fills the `.grad` of weights that are not its own, and a step uses that."""

    backward: Event
    step: Event


class Training:
    def __init__(self, scene: Scene) -> None:
        self.scene = scene
        backward = scene.incident.backward
        self.running = set(backward.executing if backward else ())
        self.reached: Weights = frozenset(node.leaf for node in self.running if node.leaf)
        """The weights whose `.grad` this backward fills."""

    def earlier_pass(self, node: Node) -> Pass | None:
        """The last one through it, unless that is this backward."""
        run = node.last_pass
        return run if run and run.call is not self.scene.backward_call else None

    def is_freed(self, node: Node) -> bool:
        by_earlier = (run := self.earlier_pass(node)) and not run.retain_graph
        is_blamed = node is self.scene.node and self.scene.kind is IncidentKind.FREED
        return is_blamed or node.freed_unwatched or bool(by_earlier and node.saves)

    def is_stale(self, node: Node) -> bool:
        hits = (hit for save in node.saves for hit in save.hits)
        is_blamed = node is self.scene.node and self.scene.kind is not IncidentKind.FREED
        return is_blamed or any(hit.bumped or hit.changed for hit in hits)

    def is_updated(self, weight: Memory, since: int) -> bool:
        """Between that time and this backward."""
        backward = self.scene.incident.backward
        return weight.was_changed(since, backward.run.call.time if backward else math.inf)

    def used_old_weights(self, node: Node) -> bool:
        made = node.call.time if node.call else 0
        return any(source.leaf and self.is_updated(source.leaf, made) for source in node.inputs)

    @cached_property
    def broken(self) -> set[Node]:
        """The nodes that cannot run."""
        return {node for node in self.running if self.is_stale(node) or self.is_freed(node)}

    @cached_property
    def spoiling_writes(self) -> list[Write]:
        """All that reached a tensor which this backward needs, in order."""
        hits = (hit for node in self.running for save in node.saves for hit in save.hits)
        return sorted({hit.write for hit in hits}, key=lambda write: write.call.time)

    @cached_property
    def doomed(self) -> set[Node]:
        """The broken nodes, and all that lead to one."""
        return self.scene.leading_to(self.broken)

    @cached_property
    def outdated(self) -> set[Node]:
        """The nodes whose results were computed from values that have changed since."""
        changed = (n for n in self.running if self.is_stale(n) or self.used_old_weights(n))
        return set(filter(self.scene.is_old, self.scene.leading_to(changed)))

    @cached_property
    def to_renew(self) -> set[Node]:
        """The old nodes that cannot run again, and those that would silently lag their weights."""
        lagging = self.outdated | self.needed if self.steps else self.outdated
        weights = {weight.address for weight in self.reached}
        copies = (n for n in lagging if not (n.leaf or (n.call and weights & {*n.call.results})))
        return set(filter(self.scene.is_old, self.doomed.union(copies))) - self.snapshots

    @property
    def snapshots(self) -> set[Node]:
        """Copies of a weight that the loss sets against that weight, and so means to be old."""
        return {
            one
            for user in self.running
            if user.name.startswith(_DISTANCES)
            for one in user.inputs
            if one.name == "CloneBackward0" and one.inputs[0].leaf and one.inputs[0] in user.inputs
        }

    @cached_property
    def results_to_renew(self) -> list[Node]:
        return list(dict.fromkeys(old for old, _ in self.scene.handovers_to(self.to_renew)))

    @cached_property
    def handovers(self) -> list[Handover]:
        return self.scene.handovers_to(self.doomed)

    @cached_property
    def carriers(self) -> list[Node]:
        return list(dict.fromkeys(old for old, _ in self.handovers))

    @cached_property
    def fresh_nodes(self) -> set[Node]:
        """Those that backward reaches without passing a carrier."""
        carriers = set(self.carriers)
        pending, found = list(self.scene.roots), set[Node]()
        while pending:
            if (node := pending.pop()) not in carriers and node not in found:
                found.add(node)
                pending += node.inputs
        return found

    @cached_property
    def fresh_weights(self) -> Weights:
        return frozenset(node.leaf for node in self.fresh_nodes if node.leaf)

    @property
    def can_be_limited(self) -> bool:
        """A reentrant checkpoint refuses `inputs=`, and `autograd.grad` too."""
        return not any(
            node.call and node.call.op == REENTRANT_CHECKPOINT_OP for node in self.running
        )

    @property
    def cut_off(self) -> Weights:
        """The wanted weights that this loss no longer reaches without the old graph."""
        wanted = self.reached if self.wanted is None else self.reached & self.wanted
        return wanted - self.fresh_weights

    @cached_property
    def ahead(self) -> list[Event]:
        """What the program would have done after this backward."""
        activations = self.scene.activations
        return self.after(activations[0], activations[0].running) if activations else []

    def after(self, activation: Activation, statement: Statement) -> list[Event]:
        outer = self.scene.callers_of(activation)
        own = activation.events_after(statement.node) if statement.tree is activation.tree else []
        rest = ((*one.step_under_way, *one.events_after(one.current)) for one in outer)
        return [*own, *chain.from_iterable(rest)]

    def repeats_within(self, activation: Activation) -> bool:
        """Whether the call that it is making may run this backward several times."""
        inner = self.scene.activations[: self.scene.activations.index(activation)]
        is_closure = any(one.step_under_way for one in (*inner, activation))
        return bool(inner) and (is_closure or any(one.loops for one in inner))

    def is_shared(self, activation: Activation) -> bool:
        """Whether a caller also comes through this function for another loss."""
        backward = self.scene.activations[0].current
        own = max(activation.times_through(backward), 1)
        return any(one.times_through(backward) > own for one in self.scene.callers_of(activation))

    @cached_property
    def steps(self) -> list[Event]:
        """The updates that this backward is for."""
        return schedule.next_steps(self.ahead)

    @cached_property
    def wanted(self) -> Weights | None:
        """The weights that this loss is meant to train. None unless the evidence shows them."""
        call = self.scene.backward_call
        if not (call and call.op == "backward" and self.scene.incident.frames):
            return None
        if known(self.scene.incident.backward).run.outer:  # it serves a loss that is out of sight
            return None
        if self.stepped_unseen & self.reached:
            return None
        found = schedule.weights_in(self.steps) if self.steps else self._all_but_a_finished_stage()
        return found if found and found & self.reached else None

    def _all_but_a_finished_stage(self) -> Weights | None:
        """With no step in sight: a new model that is fed by one which has had its training."""
        fresh = self.fresh_weights
        since = self.scene.saving_call.time if self.scene.saving_call else 0
        finished = {weight for weight in self.reached - fresh if self.is_updated(weight, since)}
        if not (finished and any(weight.parameter for weight in fresh)):
            return None
        if any(owned & fresh and owned & finished for owned in self.optimizers):
            return None
        # To clear their gradients just before this backward is to mean it for them.
        here = self.scene.activations[0] if self.scene.activations else None
        turning = here.statement_of(self.scene.turning_call) if here else None
        between = here.between(turning, here.running) if here and turning else []
        clears = schedule.of_kind((event for s in between for event in s.events), Act.CLEAR)
        return None if any(e.may_touch(finished) for e in clears) else self.reached - finished

    @cached_property
    def optimizer_objects(self) -> set[Value]:
        """Those that a variable holds."""
        found = (v for one in self.scene.activations for _, v in one.bindings.everything())
        return {value for value in found if has_role(value, Role.OPTIMIZER)}

    @cached_property
    def optimizers(self) -> set[Weights]:
        return {*map(weights_of, self.optimizer_objects)}

    @cached_property
    def stepped_unseen(self) -> Weights:
        """The code ahead gets at their optimizer, by a way that does not show when it steps."""
        return hidden_steps.stepped_weights(self.scene, self.ahead)

    def is_in_an_optimizer(self, weight: Memory | None) -> bool:
        return any(weight in owned for owned in self.optimizers)

    @cached_property
    def needed(self) -> set[Node]:
        """The nodes through which the wanted gradients flow."""
        wanted = self.reached if self.wanted is None else self.wanted
        return self.scene.leading_to(node for node in self.running if node.leaf in wanted)

    def is_missed(self, weights: Weights) -> bool:
        """Whether these weights would miss the gradient that this backward gives them."""
        # What is left for the next turn of a loop counts only if a step has already used it.
        events = self.ahead if self.scene.is_repeated else self.in_this_turn
        return self.uses_grads(events, weights)

    @property
    def in_this_turn(self) -> list[Event]:
        return [event for event in self.ahead if not event.is_next_turn]

    def uses_grads(self, events: list[Event], weights: Weights) -> bool:
        """Whether a step, or an update by hand, may take the gradients that they hold now."""
        for event, left in schedule.with_grads_left(events, weights):
            if event.act is Act.USE_GRADS and not event.is_next_turn:
                # A `.grad` of an unknown tensor may be that of any weight which no optimizer has.
                unknown = left.difference(*self.optimizers)
                if unknown if event.weights is None else left & event.weights:
                    return True
            if self._may_be_their_step(event, left):
                return True
        return bool(weights & self.stepped_unseen or schedule.steps_that_use(events, weights))

    def _may_be_their_step(self, event: Event, weights: Weights) -> bool:
        """Its optimizer is not known. One after the loop gets nothing that each turn clears."""
        if event.act is not Act.STEP or event.weights is not None or event.is_next_turn:
            return False
        ahead = schedule.with_grads_left(self.ahead, weights)
        left = next((left for one, left in ahead if one is event), weights)
        return any(map(self.is_in_an_optimizer, left))

    def graph_of(self, backward: Event) -> list[Node]:
        """What another backward runs through, as far as the variables in its loss still show."""
        values = backward.bindings.within(backward.subject) if backward.subject else ()
        return graphs.reachable(node for value in values for node in nodes_in(value))

    def graph_of_freeing_pass(self) -> set[Node]:
        """As far as its loss shows it. That of an inner pass is out of sight."""
        run = self.scene.incident.previous_pass
        for here in self.scene.activations if run and not run.outer else ():
            if freeing := here.statement_of(self.scene.turning_call):
                passes = schedule.of_kind(freeing.events, Act.BACKWARD, Act.GRAD)
                return set(self.graph_of(passes[0])) if len(passes) == 1 else set()
        return set()

    def grads_of(self, event: Event) -> Weights | None:
        """The weights whose `.grad` it fills, clears or uses. None where they are not known."""
        if event.act is not Act.BACKWARD:
            return frozenset() if event.act in (Act.GRAD, Act.FREEZE) else event.weights
        models = event.bindings.within(event.subject) if event.subject else ()
        return weights_under(self.graph_of(event)).union(*map(weights_of, models)) or None

    def events_after(
        self, activation: Activation, statement: Statement, event: Event
    ) -> list[Event]:
        own = statement.events
        return [*own[own.index(event) + 1 :], *self.after(activation, statement)]

    @cached_property
    def leaks(self) -> list[Leak]:
        """Of the backward passes that stand beside this one, and of this one."""
        found: dict[object, Leak] = {}
        for activation in self.scene.activations:
            for statement in activation.statements[: activation.running.index + 1]:
                if statement is activation.running and activation is not self.scene.activations[0]:
                    continue
                for backward in schedule.of_kind(statement.events, Act.BACKWARD):
                    if leak := self._leak_of(activation, statement, backward):
                        found.setdefault(leak.step.node, leak)
        return list(found.values())

    def _leak_of(self, activation: Activation, statement: Statement, event: Event) -> Leak | None:
        later = self.events_after(activation, statement, event)
        own = schedule.weights_in(schedule.next_steps(later))
        if statement is activation.running:
            filled = self.reached
        else:
            filled = frozenset() if event.has_inputs else weights_under(self.graph_of(event))
        # A leak is only claimed where no clearing may come in its way.
        sure = takewhile(lambda one: one.act is not Act.CLEAR or one.weights is not None, later)
        always = (replace(e, conditions=frozenset()) if e.act is Act.CLEAR else e for e in sure)
        steps = schedule.steps_that_use(always, filled - own) if own else []
        return Leak(event, steps[0]) if steps else None
