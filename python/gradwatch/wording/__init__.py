"""Looking up sentences in the catalogue, which has a folder for each language."""

import re
import tomllib
from functools import cache
from importlib import resources
from typing import Any

MOST_CHARACTERS = 48


@cache
def _catalogue() -> dict[str, Any]:
    files = resources.files(__package__).joinpath("en").iterdir()
    return tomllib.loads("\n".join(file.read_text("utf-8") for file in files))


def entry(key: str) -> Any:
    """The value at a dotted key, or None."""
    found: Any = _catalogue()
    for part in key.split("."):
        found = found.get(part) if isinstance(found, dict) else None
    return found


def say(key: str, **values: object) -> str:
    """The sentence at `key`. One with `one` and `other` forms is chosen by `count`."""
    template = entry(key)
    if isinstance(template, dict):
        template = template["one" if values["count"] == 1 else "other"]
    return str(template.format_map(values))


def sentence(key: str, **values: object) -> str:
    text = say(key, **values)
    return text[:1].upper() + text[1:]


def code(text: str) -> str:
    """A code span that holds the user's text whatever backticks it has."""
    longest = max(map(len, re.findall("`+", text)), default=0)
    fence, space = "`" * (longest + 1), " " if longest else ""
    return f"{fence}{space}{text}{space}{fence}"


def shorten(text: str, most: int = MOST_CHARACTERS) -> str:
    text = re.sub(r"\s*\n\s*", " ", text.strip())
    return text if len(text) <= most else text[: most - 1].rstrip() + "…"


def listing(items: list[str], most: int = 3) -> str:
    if len(items) > most:
        items = [*items[:most], say("words.more", count=len(items) - most)]
    if len(items) < 2:
        return "".join(items)
    return say("words.and", first=", ".join(items[:-1]), last=items[-1])
