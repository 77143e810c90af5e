"""An incident with its names and places worked out, for the parts that explain and fix it."""

import re
from functools import cached_property

from gradwatch.diagnose.carriers import carrier_name
from gradwatch.diagnose.source import names
from gradwatch.diagnose.source.names import Name, Namer
from gradwatch.trace import graphs
from gradwatch.trace.model import CHECKPOINT_OP, Call, Incident, Memory, Node, Sight, Trouble, Write
from gradwatch.trace.sources import Site
from gradwatch.wording import code, listing, say


def _is_unchanged(incident: Incident) -> bool:
    hits = incident.save.hits if incident.save else ()
    all_seen = bool(hits) and hits[-1].write.after == incident.found_version
    return all_seen and all(hit.changed is False for hit in hits)


class Story:
    def __init__(self, incident: Incident, namer: Namer) -> None:
        self.incident = incident
        self.namer = namer
        self.syntax = namer.syntax
        self.sites = namer.sites
        self.trouble = incident.trouble
        self.node = incident.node
        self.save = incident.save
        self.write: Write | None = incident.writes[0] if incident.writes else None
        source = incident.save or incident.node
        self.saving_call: Call | None = source.call if source else None
        self.backward_call = incident.backward.run.call if incident.backward else None
        self.backward_site = self.sites.of(self.backward_call)

    def site_of_write(self, write: Write | None) -> Site | None:
        seen = write is not None and write.sight not in (Sight.WINDOW, Sight.UNWATCHED)
        return self.sites.of(write.call) if write and seen else None

    @cached_property
    def tensor(self) -> Name:
        """The saved tensor: a view that has a name of its own, or else its base."""
        view = self.save.chain[-1] if self.save and self.save.chain and self.save.hits else None
        name = self.namer.assigned(view)
        return Name.of_code(name) if name else self.base

    @cached_property
    def base(self) -> Name:
        if self.save is None:
            return Name(say("words.tensor"), say("words.a_tensor"))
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

    def last_update(self, leaf: Memory) -> Call | None:
        counted = self.incident.backward.counted_steps if self.incident.backward else {}
        calls = (counted.get(leaf), leaf.writes[-1].call if leaf.writes else None)
        return max(filter(None, calls), key=lambda call: call.time, default=None)

    @cached_property
    def graph(self) -> list[Node]:
        return graphs.reachable(self.incident.backward.roots) if self.incident.backward else []

    @cached_property
    def turning_point(self) -> int:
        """The time that parts the old graph from the new: the write, or the pass that freed it."""
        earlier = self.incident.previous_pass
        if self.trouble is Trouble.FREED:
            return earlier.call.time if earlier else 1
        return self.write.call.time if self.write else 0

    def is_old(self, node: Node) -> bool:
        return node.call is None or node.call.time < self.turning_point

    @cached_property
    def above(self) -> set[Node]:
        """The nodes through which backward comes to the node."""
        return graphs.leading_to(self.graph, {self.node}) | {self.node} if self.node else set()

    @cached_property
    def handovers(self) -> list[tuple[Node, Node | None]]:
        """Each old node on the way to the fault whose result a newer node used, with that node."""
        roots = self.incident.backward.roots if self.incident.backward else []
        edges: list[tuple[Node, Node | None]] = [(root, None) for root in roots]
        edges += [(old, new) for new in self.graph if not self.is_old(new) for old in new.inputs]
        return [(old, new) for old, new in edges if old in self.above and self.is_old(old)]

    @cached_property
    def carrier_names(self) -> list[str]:
        found = (carrier_name(self, old, new) for old, new in self.handovers)
        return list(dict.fromkeys(filter(None, found)))

    @cached_property
    def is_write_repeated(self) -> bool:
        """The writing line stands above the saving line, so the write is from a later run of it."""
        site = self.site_of_write(self.write)
        saved = self.sites.beside(self.saving_call, site)
        return bool(site and saved and site.span[1] < saved.span[0])

    @property
    def text_after_backward(self) -> str:
        """The source from this backward to the next, where its own steps would stand."""
        end = self.backward_site
        rest = "\n".join(end.source.lines[end.line - 1 :]) if end else ""
        return rest.partition(".backward(")[2].partition(".backward(")[0]

    @property
    def has_several_optimizers(self) -> bool:
        """Going by the text, since the later ones have not stepped yet."""
        site = self.backward_site
        steps = re.findall(r"[\w.]+\.step\(\w*", site.source.compiled) if site else []
        return len(set(steps)) > 1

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
        view = namer.assigned(made_view) or (
            self.write and self.save and namer.argument(self.write.call, self.save.memory)
        )
        if self.trouble is Trouble.STALE_VIEW and self.save:
            view = namer.argument(self.incident.refused or self.saving_call, self.save.memory)
        node = code(names.node_name(self.node)) if self.node else say("words.a_node")
        backward = namer.expression(self.backward_call)
        op = names.op_name(self.saving_call.op) if self.saving_call else None
        if self.node and (op is None or op in ("backward", "grad")):
            op = names.forward_name(self.node)
        return {
            "tensor": self.tensor.prose,
            "base": self.base.prose,
            "view": code(view) if view else say("words.its_input"),
            "node": say("words.the_checkpoint") if op == CHECKPOINT_OP else node,
            "op": code(op or "?"),
            "writer": namer.writer(self.write) if self.write else say("words.unseen_writer"),
            "backward": code(
                backward if backward and not backward.startswith("(…)") else "backward"
            ),
            "carrier": next(map(code, self.carrier_names), say("words.old_result")),
            "carriers": listing(list(map(code, self.carrier_names))) or say("words.old_result"),
            "saved_line": self.line_words(self.sites.of(self.saving_call)),
            "write_line": self.line_words(self.site_of_write(self.write)),
        }
