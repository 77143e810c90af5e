"""A scene with its names, for the parts that explain and fix it."""

from functools import cached_property

from gradwatch.diagnose.evidence import libraries
from gradwatch.diagnose.evidence.carriers import carrier_names, is_kept_inside
from gradwatch.diagnose.evidence.scene import Handover, Scene
from gradwatch.diagnose.evidence.training import Training
from gradwatch.diagnose.source import names
from gradwatch.diagnose.source.names import Name
from gradwatch.trace.graphs import uses_parameter
from gradwatch.trace.incident import Incident
from gradwatch.trace.model import CHECKPOINT_OP, IncidentKind, KeptAs, KnownBy, Node
from gradwatch.trace.sources import Site
from gradwatch.wording import code, listing, say

RELATED = {
    IncidentKind.FREED,
    IncidentKind.RECOMPUTED,
    IncidentKind.DETACHED,
    IncidentKind.LEAF,
    IncidentKind.LEAF_VIEW,
    IncidentKind.MULTI_VIEW,
    IncidentKind.FUNCTION_VIEW,
    IncidentKind.NO_GRAD_VIEW,
    IncidentKind.STALE_VIEW,
    IncidentKind.INFERENCE,
    IncidentKind.INFERENCE_WRITE,
    IncidentKind.EXPANDED,
    IncidentKind.OVERLAP,
}
"""The neighbours of the in-place error."""


def _is_unchanged(incident: Incident) -> bool:
    hits = incident.save.hits if incident.save else ()
    all_seen = bool(hits) and hits[-1].write.after == incident.found_version
    return all_seen and all(hit.changed is False for hit in hits)


class Story(Scene):
    @cached_property
    def training(self) -> Training:
        return Training(self)

    @cached_property
    def tensor(self) -> Name:
        """The saved tensor: a view that has a name of its own, or else its base."""
        is_at_fault = self.save and (self.save.hits or self.kind is IncidentKind.INPUT_NOT_REQUIRED)
        view = self.save.chain[-1] if self.save and self.save.chain and is_at_fault else None
        # Of a leaf's view, it is the leaf that the story is about.
        name = None if self.kind is IncidentKind.LEAF_VIEW else self.namer.assigned(view)
        return Name.of_code(name) if name else self.base

    @cached_property
    def base(self) -> Name:
        if self.save is None:
            return Name(say("words.tensor"), say("words.a_tensor"))
        first_view = self.save.chain[0] if self.save.chain else None
        is_plain_leaf = self.kind is IncidentKind.LEAF_VIEW and not self.save.memory.owners
        if is_plain_leaf and (name := self.namer.argument(first_view, self.save.memory)):
            return Name.of_code(name)
        return self.namer.tensor(self.save.memory, self.save, self.write, self.node)

    @property
    def values_unchanged(self) -> bool:
        """Every write that bumped the version is known to have left the saved values alone."""
        return all(map(_is_unchanged, (self.incident, *self.incident.also)))

    @property
    def last_version(self) -> int:
        """The version after the last write, which in a long loop is not among those kept."""
        found, last = self.incident.found_version, self.incident.writes[-1].after
        return found if found and self.save and self.save.is_full else last

    @property
    def is_counted(self) -> bool:
        """The write bumped the version of the saved tensor."""
        hits = self.save.hits if self.save else ()
        return any(hit.bumped for hit in hits if hit.write is self.write)

    @property
    def is_write_seen(self) -> bool:
        return self.write is not None and self.write.known_by is KnownBy.CALL

    @property
    def write_op(self) -> str:
        return self.write.op if self.write else ""

    @property
    def kept_as(self) -> KeptAs | None:
        return self.save.kept_as if self.save else None

    @property
    def is_read_by_function(self) -> bool:
        """A custom Function that is no checkpoint read it, and its backward does so again."""
        name = self.node.name if self.node and self.kept_as is KeptAs.REREAD else ""
        return name.endswith("Backward") and name != "CheckpointFunctionBackward"

    @property
    def is_update_by_backward(self) -> bool:
        """A custom Function was given the tensor, a constant, and a backward updates it."""
        save, saving = self.save, self.saving_call
        if not (save and saving and self.write and self.write.call.in_backward):
            return False
        is_given = saving.op.endswith(".apply") and save.address in saving.arguments
        return is_given and not save.requires_grad

    @property
    def is_related(self) -> bool:
        return self.kind in RELATED

    @property
    def is_by_step(self) -> bool:
        return bool(self.write and self.write.call.step)

    @property
    def is_weight(self) -> bool:
        """A plain leaf counts if it has a gradient and is updated whole, unlike sample points."""
        save, write = self.save, self.write
        if not (save and write):
            return False
        is_update = write.target and write.target.has_grad and write.op != "__setitem__"
        return save.memory.parameter or self.is_by_step or bool(is_update)

    @property
    def feeds_another_model(self) -> bool:
        """An old result is the input of a new forward pass, not just a term of the loss."""
        return any(not self.is_old(node) and uses_parameter(node) for node in self.above)

    @property
    def has_new_forward(self) -> bool:
        return any(not self.is_old(node) and uses_parameter(node) for node in self.graph)

    @cached_property
    def shared(self) -> list[Handover]:
        """The handovers, or if both losses came before either backward, where their graphs join."""
        is_whole = self.kind is IncidentKind.FREED and not any(new for _, new in self.handovers)
        earlier = self.training.graph_of_freeing_pass() if is_whole else set()
        users = (node for node in self.graph if node not in earlier)
        joined = earlier & self.above
        joins: list[Handover] = [(old, new) for new in users for old in new.inputs if old in joined]
        return joins or self.handovers

    @cached_property
    def carrier_names(self) -> list[str]:
        return carrier_names(self, self.shared)

    def results_among(self, nodes: set[Node]) -> str:
        """The carriers by name, with the other old results that these nodes hand on."""
        handovers = [*self.handovers, *self.handovers_to(nodes)]
        return listing([*map(code, carrier_names(self, handovers))]) or self.words["carriers"]

    @cached_property
    def is_carried_inside(self) -> bool:
        """Installed code hands the old results on, and none passes through the user's."""
        return self.is_repeated and {is_kept_inside(self, *one) for one in self.handovers} == {True}

    def _nameless_carrier(self) -> str:
        call = self.namer.expression(self.handovers[0][0].call) if self.handovers else None
        key = "words.kept_result" if self.is_carried_inside else "words.old_result_of"
        return say(key, call=code(call)) if call and self.is_repeated else say("words.old_result")

    def line_words(self, site: Site | None) -> str:
        if site is None:
            return say("words.unknown_line")
        here = self.backward_site
        if site.source.cell and here and here.source is not site.source:
            return say("words.line_in", line=site.line, source=site.source.cell.label)
        return say("words.line", line=site.line)

    @cached_property
    def words(self) -> dict[str, str]:
        """The values that any sentence about this story may use."""
        namer = self.namer
        made_view = self.save.chain[-1] if self.save and self.save.chain else None
        is_one = made_view and len(made_view.results) == 1  # or else that name is the tuple's
        view = (is_one and namer.assigned(made_view)) or (
            self.write and self.save and namer.argument(self.write.call, self.save.memory)
        )
        if self.kind is IncidentKind.STALE_VIEW and self.save:
            view = namer.argument(self.incident.refused or self.saving_call, self.save.memory)
        node = code(names.node_name(self.node)) if self.node else say("words.a_node")
        backward = namer.expression(self.backward_call)
        op = names.op_name(self.saving_call.op) if self.saving_call else None
        if self.node and (op is None or op in ("backward", "grad")):
            op = names.forward_name(self.node)
        writer = namer.writer(self.write) if self.write else say("words.unseen_writer")
        carriers = [*map(code, self.carrier_names)] or [self._nameless_carrier()]
        return {
            "tensor": self.tensor.prose,
            "base": self.base.prose,
            "view": code(view) if view else say("words.its_input"),
            "node": say("words.the_checkpoint") if op == CHECKPOINT_OP else node,
            "op": code(op or "?"),
            "writer": libraries.hidden_writer(self) or writer,
            "backward": code(
                backward if backward and not backward.startswith("(…)") else "backward"
            ),
            "carrier": carriers[0],
            "carriers": listing(carriers),
            "saved_line": self.line_words(self.sites.of(self.saving_call)),
            "write_line": self.line_words(self.site_of_write(self.write)),
        }
