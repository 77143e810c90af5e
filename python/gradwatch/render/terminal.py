"""Lines of text for a terminal: colour, wrapping by cell width, and an ASCII fallback."""

import re

from wcwidth import wcswidth

from gradwatch.render.prose import pieces, printable

WIDTH = 96

BOLD, DIM = "1", "2"
RED, GREEN, YELLOW, BLUE, PURPLE, CYAN = "31", "32", "33", "34", "35", "36"

_ASCII_STAND_INS = str.maketrans(
    {"→": "->", "·": "-", "×": "x", "…": "...", "—": "--", "–": "-", "│": "|"}
    | {"−": "-", "²": "^2", "√": "sqrt ", "≥": ">=", "≤": "<="}
    | {"‘": "'", "’": "'", "“": '"', "”": '"', "\N{NO-BREAK SPACE}": " "}
)
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")


def cells(text: str) -> int:
    """The columns that `text` takes: two for a Chinese character, none for a colour code."""
    return max(0, int(wcswidth(_COLOUR_CODE.sub("", text))))


class Terminal:
    """Collects lines. Everything that comes from a report goes in through `paint`."""

    def __init__(self, *, colour: bool, ascii_only: bool) -> None:
        self._colour = colour
        self._ascii_only = ascii_only
        self._lines: list[str] = []

    def paint(self, text: str, *styles: str) -> str:
        text = printable(text).replace("\t", "    ").replace("\n", " ")
        if self._ascii_only:
            text = text.translate(_ASCII_STAND_INS).encode("ascii", "backslashreplace").decode()
        if self._colour and styles and text:
            return f"\x1b[{';'.join(styles)}m{text}\x1b[0m"
        return text

    def line(self, text: str) -> None:
        self._lines.append(text.rstrip())

    def gap(self) -> None:
        if self._lines and self._lines[-1]:
            self._lines.append("")

    def paragraph(self, prose: str, *styles: str, lead: str = "", indent: int = 0) -> None:
        """Wrap `prose` after the painted `lead`, with later lines indented. Code is not split."""
        current, has_words = lead or " " * indent, False
        for word in self._words(prose, styles):
            if has_words and cells(current) + 1 + cells(word) > WIDTH:
                self.line(current)
                current, has_words = " " * indent, False
            current += f" {word}" if has_words else word
            has_words = True
        if current.strip():
            self.line(current)

    def text(self) -> str:
        return "\n".join(self._lines).rstrip("\n")

    def _words(self, prose: str, styles: tuple[str, ...]) -> list[str]:
        words = [""]
        for text, is_code in pieces(prose):
            if is_code:
                words[-1] += self.paint(f"`{text}`", *styles, CYAN)
            else:
                first, *others = (self.paint(word, *styles) for word in text.split(" "))
                words[-1] += first
                words += others
        return [word for word in words if word]
