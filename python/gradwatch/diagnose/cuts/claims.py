"""Whether a pass is another optimizer's loss, as a critic's is, whose cut is then meant."""

import ast

from gradwatch.diagnose.source.syntax import Syntax, called_name, is_store
from gradwatch.trace.cuts import FollowedPass, Starved
from gradwatch.trace.model import Call
from gradwatch.trace.sources import Sites


def other_step(followed: FollowedPass, starved: Starved, sites: Sites) -> Call | None:
    """One that came next after a pass from this place, if the starved optimizer got nothing."""
    if len(starved.weights) < starved.trainable:
        return None
    place, own = sites.user_stack(followed.run.call), sites.user_stack(starved.step)
    turns = (one for one in starved.passes if sites.user_stack(one.run.call) == place)
    return next(
        (step for one in turns for step in one.steps if sites.user_stack(step) != own), None
    )


def step_together(one: Call, other: Call, syntax: Syntax) -> bool:
    """As an encoder's and a decoder's do after one loss: nothing is computed between the two."""
    site = syntax.sites.of(one)
    first, second = syntax.at(site), syntax.at(syntax.beside(other, site))
    if not (first and second):
        return False
    tree = first[0]
    pair = tree.statement(first[1]), tree.statement(second[1])
    if pair[1] not in (block := tree.block(pair[0])):
        return False
    start, end = sorted(map(block.index, pair))
    between = (node for statement in block[start + 1 : end] for node in ast.walk(statement))
    return not any(is_store(node) or called_name(node) == "backward" for node in between)
