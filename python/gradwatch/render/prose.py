"""The report's sentences, whose only markup is CommonMark code spans."""

import re
from collections.abc import Iterator

_CODE_SPAN = re.compile(r"(?<!`)(`+)(?!`)(.+?)(?<!`)\1(?!`)", re.DOTALL)
# Control characters would drive a terminal, and neither they nor surrogates are valid in XML.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def pieces(prose: str) -> Iterator[tuple[str, bool]]:
    """Each run of text, with whether it is code."""
    position = 0
    for match in _CODE_SPAN.finditer(prose):
        if match.start() > position:
            yield prose[position : match.start()], False
        code = match[2]
        padded = code.startswith(" ") and code.endswith(" ") and code.strip()
        yield (code[1:-1] if padded else code), True
        position = match.end()
    if position < len(prose):
        yield prose[position:], False


def plain(prose: str) -> str:
    return "".join(text for text, _ in pieces(prose))


def printable(text: str) -> str:
    """`text` with Python's escapes in place of the characters that cannot be shown."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)
