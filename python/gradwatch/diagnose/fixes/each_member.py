"""One loop over a collection of agents or layers, in place of the same lines for each of them."""

from collections.abc import Callable, Iterable

from gradwatch.diagnose.evidence.turns import Turn
from gradwatch.diagnose.source.flow import Path
from gradwatch.diagnose.source.patch import indentation_step
from gradwatch.trace.variables import Container

_MEMBER = "\0"
"""Stands for the loop's variable. No source has this character."""


def for_each(turn: Turn, word: str, items: str, body: Callable[[str], list[str]]) -> list[str]:
    name, step = turn.activation.unused_name(word), indentation_step(turn.activation.tree)
    return [f"for {name} in {items}:", *(step + line for line in body(name))]


def for_all_members(turn: Turn, lines_by_path: Iterable[tuple[Path, list[str]]]) -> list[str]:
    found: list[str] = []
    by_collection: dict[Path, dict[Path, list[str]]] = {}
    for path, lines in lines_by_path:
        if member := turn.member_in(path):
            attributes = by_collection.setdefault(member[:-1], {})
            attributes[path[len(member) :]] = [
                line.replace("".join(member), _MEMBER) for line in lines
            ]
        else:
            found += lines
    for collection, attributes in by_collection.items():
        found += _loop(turn, collection, [line for lines in attributes.values() for line in lines])
    return found


def _loop(turn: Turn, collection: Path, lines: list[str]) -> list[str]:
    value, items = turn.activation.bindings.at(collection), "".join(collection)
    is_dict = (
        value.kind is dict if isinstance(value, Container) else "Dict" in getattr(value, "name", "")
    )
    items += ".values()" if is_dict else ""
    return for_each(
        turn, "member", items, lambda name: [one.replace(_MEMBER, name) for one in lines]
    )
