"""Lines of text for a terminal: colour, wrapping by cell width, and ASCII stand-ins."""

import re

from wcwidth import wcswidth

from gradwatch.render.prose import pieces, printable
from gradwatch.wording import HAN, WIDE_PUNCTUATION, labelled

WIDTH = 96

BOLD, DIM = "1", "2"
RED, GREEN, YELLOW, BLUE, PURPLE, CYAN = "31", "32", "33", "34", "35", "36"

_ASCII_STAND_INS = str.maketrans(
    {"→": "->", "·": "-", "×": "x", "…": "...", "—": "--", "–": "-", "│": "|"}
    | {"−": "-", "²": "^2", "√": "sqrt ", "≥": ">=", "≤": "<="}
    | {"‘": "'", "’": "'", "“": '"', "”": '"', "\N{NO-BREAK SPACE}": " "}
)
_CHINESE = re.compile(f"[{HAN}{WIDE_PUNCTUATION}]")
_PARTS = re.compile(f"[ {HAN}{WIDE_PUNCTUATION}]|[^ {HAN}{WIDE_PUNCTUATION}]+")
_OPENING_MARKS, _CLOSING_MARKS = "（《“‘([", "，。、；：！？）》”’…,.;:!?)]"
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")


def cells(text: str) -> int:
    """The columns that `text` takes: two for a Chinese character, none for a colour code."""
    return max(0, int(wcswidth(_COLOUR_CODE.sub("", text))))


class Terminal:
    """Collects lines. Everything that comes from a report goes in through `paint`."""

    def __init__(self, *, colour: bool, encoding: str) -> None:
        self._colour = colour
        self._encoding = encoding
        self._lines: list[str] = []

    def paint(self, text: str, *styles: str) -> str:
        text = writable(printable(text).replace("\t", "    ").replace("\n", " "), self._encoding)
        if self._colour and styles and text:
            return f"\x1b[{';'.join(styles)}m{text}\x1b[0m"
        return text

    def label(self, label: str, *styles: str) -> str:
        """The label with its colon, ready for the text that follows."""
        text = labelled(label)
        return self.paint(text.rstrip(), *styles) + " " * text.endswith(" ")

    def line(self, text: str) -> None:
        self._lines.append(text.rstrip())

    def gap(self) -> None:
        if self._lines and self._lines[-1]:
            self._lines.append("")

    def paragraph(self, prose: str, *styles: str, lead: str = "", indent: int = 0) -> None:
        """Wrap `prose` after the painted `lead`, with later lines indented. Code is not split."""
        current, has_words = lead or " " * indent, False
        for gap, word in self._words(prose, styles):
            if has_words and cells(current + gap + word) > WIDTH:
                self.line(current)
                current, has_words = " " * indent, False
            current += gap + word if has_words else word
            has_words = True
        if current.strip():
            self.line(current)

    def text(self) -> str:
        return "\n".join(self._lines).rstrip("\n")

    def _words(self, prose: str, styles: tuple[str, ...]) -> list[tuple[str, str]]:
        """The parts between which a line may break, each after the space that it follows."""
        gaps, words, previous = [""], [""], ""
        for text, is_code in pieces(prose):
            for part in [f"`{text}`"] if is_code else _PARTS.findall(text):
                if part != " ":
                    if words[-1] and (previous == " " or _may_break(previous[-1], part[0])):
                        gaps.append(" " * (previous == " "))
                        words.append("")
                    words[-1] += self.paint(part, *styles, *[CYAN] * is_code)
                previous = part
        return list(zip(gaps, words, strict=True))


def _may_break(before: str, after: str) -> bool:
    """Chinese has no spaces, and breaks anywhere but between a mark and what it belongs to."""
    is_chinese = _CHINESE.search(before + after)
    return bool(is_chinese) and before not in _OPENING_MARKS and after not in _CLOSING_MARKS


def writable(text: str, encoding: str) -> str:
    """`text` with an ASCII stand-in, or else an escape, for each character the encoding lacks."""
    kept = (c if c.encode(encoding, "ignore") else c.translate(_ASCII_STAND_INS) for c in text)
    return "".join(kept).encode(encoding, "backslashreplace").decode(encoding)
