"""A custom backward or a hook wrote into a gradient that another branch had been given too."""

import ast
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from gradwatch.diagnose.captions import captions
from gradwatch.diagnose.causes.cause import Cause
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.fixes.fix import Fix, Rewrite, advice, offer
from gradwatch.diagnose.picture.picture import Picture
from gradwatch.diagnose.places import Places
from gradwatch.diagnose.source import flow, names, syntax
from gradwatch.diagnose.source.arguments import arguments_on
from gradwatch.diagnose.source.patch import Patch, as_kind, known, only, require
from gradwatch.format import types as fmt
from gradwatch.wording import code, say


class _Places(Places):
    def to_json(self) -> list[fmt.Place]:
        story, replay = self.story, self.picture.replay
        giver, write = known(story.incident.shared_by), known(story.write)
        shared = say("shared_gradient.shared", giver=code(names.node_name(giver)))
        by = say("place.by", writer=code(story.namer.write_label(write)))
        used = say("shared_gradient.used", **story.words)
        visit = replay.visit(story.node, story.incident.backward)
        return [
            self._place(1, "shared_gradient.shared", shared, giver.call, replay.made.get(giver)),
            self._place(2, "overwritten", by, write.call, replay.written.get(write)),
            self._place(3, "used", used, story.backward_call, visit),
        ]


class SharedGradient(Cause):
    name = "shared_gradient"
    places = _Places

    def applies(self) -> bool:
        return self.story.incident.shared_by is not None

    @cached_property
    def words(self) -> dict[str, str]:
        giver = known(self.story.incident.shared_by)
        return {**self.story.words, "giver": code(names.node_name(giver))}

    def headline_key(self) -> str:
        return "shared_gradient.written"

    def own_fields(self, picture: Picture) -> dict[Any, Any]:
        told: fmt.Captions = {
            **captions(self.story, picture),
            "node": say("shared_gradient.caption.node"),
            "writer": self.story.namer.write_label(known(self.story.write)),
            "writer_detail": say("shared_gradient.caption.writer"),
            "writes": say("shared_gradient.caption.writes"),
        }
        return {"captions": told}

    def rewrites(self) -> Iterable[Rewrite]:
        return [_copy_the_gradient, advice("new_gradient")]


def _copy_the_gradient(story: Story) -> Fix:
    """At the top of the function whose parameter it is, so that every later line gets the copy."""
    write = known(story.write)
    tree, node = known(story.syntax.of(write.call))
    function = as_kind(tree.function(node), ast.FunctionDef)
    chain = [write.call, *(alias.call for alias in write.memory.aliases or ())]
    given = (arguments_on(story.syntax, call, write.memory.address) for call in chain)
    used = {flow.path_of(one) for ones in given for one in ones if tree.function(one) is function}
    parameters = [parameter.arg for parameter in function.args.args]
    name = only([name for name in parameters if (name,) in used])
    # A helper's caller may count on the write, and a hook that returns nothing does.
    require(function.name == "backward" or _returns_a_value(function))
    inner, outer = (story.sites.user_stack(known(c)) for c in (write.call, story.backward_call))
    require(len(inner) == len(outer) + 1)
    first = next(one for one in function.body if name in syntax.names_in(one))
    require(not isinstance(first, ast.If))  # it may be asking whether there is a gradient
    patch = Patch().insert_before(tree, first, [f"{name} = {name}.clone()"])
    return offer(story, "copy_gradient", patch, keeps_result=True, name=code(name))


def _returns_a_value(function: ast.FunctionDef) -> bool:
    last = function.body[-1]
    return isinstance(last, ast.Return) and last.value is not None
