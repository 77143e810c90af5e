"""Looking up sentences in the catalogue, which has a folder for each language."""

import os
import re
import string
import tomllib
from collections.abc import Mapping
from functools import cache
from importlib import resources
from typing import Any

from gradwatch.errors import GradwatchError
from gradwatch.wording import languages

MOST_CHARACTERS = 48
_LAYOUT = re.compile(r"(?<=[(\[{])\s*\n\s*|,?\s*\n\s*(?=[)\]}])|\s*\n\s*(?=\.\w)")
"""What a formatter adds to spread a call over several lines."""
HAN = "\u3400-\u9fff"
WIDE_PUNCTUATION = "\u3001-\u303f\uff01-\uff5e"
# Chinese has a space between a character and a word in Latin letters, and nowhere else.
_NO_SPACE = re.compile(f"[{HAN}] [{HAN}]|[{WIDE_PUNCTUATION}] .|. [{WIDE_PUNCTUATION}]")


@cache
def catalogue(language: str) -> dict[str, Any]:
    files = resources.files(__package__).joinpath(language).iterdir()
    return tomllib.loads("\n".join(file.read_text("utf-8") for file in files))


def entry(key: str) -> Any:
    """The value at a dotted key, or None."""
    found: Any = catalogue(languages.current())
    for part in key.split("."):
        found = found.get(part) if isinstance(found, dict) else None
    return found


def say(key: str, **values: object) -> str:
    """The sentence at `key`. One with `one` and `other` forms is chosen by `count`."""
    template = entry(key)
    if isinstance(template, dict):
        template = template["one" if values["count"] == 1 else "other"]
    return fill(template, values)


def fill(template: str, values: Mapping[str, object]) -> str:
    """As `format_map`. A value may be code or Chinese, so the spaces beside it are judged here."""
    if languages.current() == languages.ENGLISH:
        return template.format_map(values)
    text = ""
    for words, name, spec, conversion in string.Formatter().parse(template):
        text += words[1:] if _NO_SPACE.fullmatch(text[-1:] + words[:2]) else words
        if name is not None:
            value = f"{{0{'!' + conversion if conversion else ''}:{spec}}}".format(values[name])
            is_spare = words and _NO_SPACE.fullmatch(text[-2:] + value[:1])
            text = (text[:-1] if is_spare else text) + value
    return text


def choose_language(asked: str | None, option: str = "lang") -> str:
    """The language to use. One that is asked for by name must be in the catalogue."""
    name, given = (option, asked) if asked else (languages.VARIABLE, os.getenv(languages.VARIABLE))
    if given and not languages.named(given):
        known = " / ".join(languages.LANGUAGES)
        raise GradwatchError(say("misuse.language", name=name, languages=known, given=given))
    return languages.named(asked or "") or languages.current()


def labelled(label: str, text: str = "") -> str:
    return say("punctuation.labelled", label=label) + text


def aside(text: str, remark: str) -> str:
    """`text`, with the remark in brackets if there is one."""
    return say("punctuation.aside", text=text, remark=remark) if remark else text


def paragraph(sentences: list[str]) -> str:
    return say("punctuation.sentence_gap").join(sentences)


def sentence(key: str, **values: object) -> str:
    text = say(key, **values)
    return text[:1].upper() + text[1:]


def code(text: str) -> str:
    """A code span that holds the user's text whatever backticks it has."""
    longest = max(map(len, re.findall("`+", text)), default=0)
    fence, space = "`" * (longest + 1), " " if longest else ""
    return f"{fence}{space}{text}{space}{fence}"


def shorten(text: str, most: int = MOST_CHARACTERS) -> str:
    text = re.sub(r"\s*\n\s*", " ", _LAYOUT.sub("", text.strip()))
    return text if len(text) <= most else text[: most - 1].rstrip() + "…"


def listing(items: list[str], most: int = 3) -> str:
    if len(items) > most:
        items = [*items[:most], say("words.more", count=len(items) - most)]
    if len(items) < 2:
        return "".join(items)
    return say("words.and", first=say("punctuation.between_items").join(items[:-1]), last=items[-1])
