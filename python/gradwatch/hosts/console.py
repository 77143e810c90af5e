"""Writing to standard error, whatever its encoding and whether or not it is a terminal."""

import codecs
import contextlib
import os
import sys
from collections.abc import Callable

from gradwatch.format.types import Report
from gradwatch.render.terminal import BOLD, CYAN, GREEN, RED, Terminal, cells, writable
from gradwatch.render.text import to_text

_DIFF_STYLES = {"--- a/": BOLD, "+++ b/": BOLD, "@@": CYAN, "-": RED, "+": GREEN}


def text_for(stream: object, report: Report, *, colour: bool = False) -> str:
    """The diagnosis, in the characters that the stream can write."""
    return to_text(report, colour=colour, encoding=_encoding_of(stream), recap=True)


class Console:
    def __init__(self, colour: str = "auto", rank: int | None = None) -> None:
        """`colour` is `auto`, `always` or `never`. A rank starts each line, as in PyTorch's log."""
        self._colour = colour
        self._prefix = "" if rank is None else f"[rank{rank}]: "
        self._flashed = 0

    def show(self, report: Report, *, then: str = "") -> None:
        text = text_for(sys.stderr, report, colour=self._wants_colour())
        self._write(f"\n{text}\n\ngradwatch: {then}" if then else f"\n{text}")

    def say(self, message: str) -> None:
        self._write(f"gradwatch: {message}")

    def announce(self, prose: str) -> None:
        self.tell(prose, label="gradwatch")

    def tell(
        self,
        prose: str,
        *,
        label: str = "",
        colour: str = BOLD,
        indent: int = 0,
        bullet: bool = False,
    ) -> None:
        """A wrapped paragraph, after a coloured label or a dash."""

        def draw(out: Terminal) -> None:
            mark = out.label(label, BOLD, colour) if label else "- " * bullet
            out.paragraph(prose, lead=" " * indent + mark, indent=indent + 2 * bool(mark))

        self._draw(draw)

    def quote(self, lines: list[str], *, as_diff: bool = False) -> None:
        def draw(out: Terminal) -> None:
            for line in lines:
                styles = [style for start, style in _DIFF_STYLES.items() if line.startswith(start)]
                out.line(out.paint(line, *styles[:as_diff]))

        self._draw(draw)

    def gap(self) -> None:
        self._write("")

    def flash(self, text: str) -> bool:
        """Show a line that the next one replaces. False if there is no terminal to do that."""
        if possible := _is_colour_terminal():
            sys.stderr.write(f"\r{text}{' ' * (self._flashed - cells(text))}\r")
            sys.stderr.flush()
            self._flashed = cells(text)
        return possible

    def _draw(self, draw: Callable[[Terminal], None]) -> None:
        draw(out := Terminal(colour=self._wants_colour(), encoding=_encoding_of(sys.stderr)))
        self._write(out.text())

    def _write(self, text: str) -> None:
        text = writable(text, _encoding_of(sys.stderr))
        # The program may have closed or replaced either stream, and must not fail for that.
        with contextlib.suppress(OSError, ValueError, AttributeError):
            sys.stdout.flush()
        with contextlib.suppress(OSError, ValueError, AttributeError):
            # One write, so that the lines of two ranks don't interleave.
            sys.stderr.write("".join(f"{self._prefix}{line}\n" for line in text.split("\n")))
            sys.stderr.flush()

    def _wants_colour(self) -> bool:
        if self._colour == "auto":
            wanted = not os.environ.get("NO_COLOR") and (
                bool(os.environ.get("FORCE_COLOR")) or _is_colour_terminal()
            )
        else:
            wanted = self._colour == "always"
        if wanted and sys.platform == "win32":
            import colorama

            colorama.just_fix_windows_console()
        return wanted


def _is_colour_terminal() -> bool:
    try:
        return sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    except (ValueError, AttributeError):
        return False


def _encoding_of(stream: object) -> str:
    try:
        return codecs.lookup(getattr(stream, "encoding", None) or "utf-8").name
    except LookupError:
        return "ascii"
