"""What the causes share that blame one line, and no write to a saved tensor."""

from functools import cached_property
from math import inf
from typing import Any, NamedTuple

from gradwatch.diagnose.causes.cause import Cause
from gradwatch.diagnose.fixes.fix import Fix, Rewrite, offer
from gradwatch.diagnose.picture.picture import Picture
from gradwatch.diagnose.source import names
from gradwatch.diagnose.source.patch import Patch
from gradwatch.format import types as fmt
from gradwatch.format.types import present
from gradwatch.trace.model import GRADIENT_OP, Call, Node
from gradwatch.trace.sources import Site
from gradwatch.wording import code, listing, say

MOST_CALLERS = 2
_ROLES: dict[int, fmt.PlaceRole] = {1: "saved", 2: "write", 3: "backward"}


class Spot(NamedTuple):
    number: fmt.PlaceNumber
    key: str
    """Of its title and text in the catalogue."""
    call: Call | None
    site: Site | None = None
    """In place of the call's innermost line."""


class OneLine(Cause):
    """It tells its own places, of which number 2 is the line that is to blame."""

    caption = ""
    """The key of the words on that line's box."""

    def spots(self) -> list[Spot]:
        raise NotImplementedError

    def leaves(self) -> list[Node]:
        """Those whose gradient is lost or spoiled."""
        return []

    @property
    def gradient_read(self) -> str:
        """The `.grad` that the user's code failed on."""
        return code(self.story.namer.expression(self.story.incident.refused) or GRADIENT_OP)

    def own_words(self) -> dict[str, str]:
        return {}

    @cached_property
    def words(self) -> dict[str, str]:
        labels = (self.story.namer.label(leaf) for leaf in self._leaves_by_use())
        weights = listing([code(name) for name in dict.fromkeys(labels) if name])
        return {**self.story.words, "weights": weights or say("cut.unnamed"), **self.own_words()}

    def advice(self, key: str) -> Rewrite:
        return lambda story: self.offer(key)

    def offer(self, key: str, patch: Patch | None = None, *, keeps_result: bool = False) -> Fix:
        words: dict[str, Any] = self.words
        return offer(self.story, key, patch, keeps_result=keeps_result, **words)

    def _leaves_by_use(self) -> list[Node]:
        """In the order of the forward pass, and of each call's arguments."""
        order: dict[Node, tuple[int, int]] = {}
        for user in self.story.graph:
            for leaf in user.inputs:
                if leaf.leaf and user.call and leaf.leaf.address in user.call.arguments:
                    use = user.call.time, user.call.arguments.index(leaf.leaf.address)
                    order[leaf] = min(use, order.get(leaf, use))
        return sorted(self.leaves(), key=lambda leaf: order.get(leaf, (inf, leaf.serial)))

    def own_fields(self, picture: Picture) -> dict[Any, Any]:
        story, spots = self.story, self.spots()
        places = [self._place(spot, picture) for spot in spots if spot.call or spot.number == 2]
        blamed = next((spot.call for spot in spots if spot.number == 2), None)
        write: fmt.FindingWrite = {
            "op": names.without_underscores(blamed.op) if blamed else "unknown",
            "label": story.namer.expression(blamed) or say("cut.unobserved"),
            "site": next((place["site"] for place in places if place["number"] == 2), None),
            "between": None,
            "before": None,
            "after": None,
            "node": picture.ids.get(story.node) if story.node else None,
        }
        first = next((place["site"] for place in places if place["number"] == 1), None)
        node = names.node_name(story.node) if story.node else say("words.unknown_node")
        return {
            "places": [place for place in places if place["site"] or len(places) == 1],
            "writes": [write],
            "node": {"name": node, "id": None},
            "saved": {"site": first, "version": None},
            "captions": self.captions(write["label"]),
            **present(leaves=[picture.ids[one] for one in self.leaves() if one in picture.ids]),
        }

    def captions(self, label: str) -> fmt.Captions:
        return fmt.Captions(
            node=say(f"{self.caption}.leaf"),
            writer=label,
            writer_detail=say(f"{self.caption}.line"),
            tensor="",
            saves="",
            writes="",
        )

    def _place(self, spot: Spot, picture: Picture) -> fmt.Place:
        story, tables = self.story, picture.tables
        site = spot.site or story.sites.of(spot.call)
        stack = story.sites.user_stack(spot.call) if spot.call and spot.number == 2 else []
        callers = stack[stack.index(site) + 1 :][:MOST_CALLERS] if site in stack else []
        made = (step for node, step in picture.replay.made.items() if node.call is spot.call)
        return {
            "number": spot.number,
            "role": _ROLES[spot.number],
            "title": say(f"{spot.key}.title"),
            "text": say(f"{spot.key}.text", **self.words),
            "site": tables.site(story.syntax.widened(site)),
            **present(
                callers=[tables.site(one) for one in callers],
                stack=tables.stack(spot.call) if spot.call else None,
                step=next(made, None) if spot.call else None,
            ),
        }
