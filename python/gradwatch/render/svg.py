"""A report's graph as SVG, laid out by Graphviz's `dot` program."""

import re
import shutil
import subprocess

from gradwatch.errors import ReportError
from gradwatch.format.types import (
    Report,
)
from gradwatch.render.dot import FONT, to_graphviz

# Left out to keep notebooks small. The titles are internal names, which would be tooltips.
_CLUTTER = re.compile(
    r"<!--.*?-->\s*|<title>.*?</title>\s*"
    r'| (text-anchor="start"|font-family="[^"]*"|(id|class)="(node|edge|clust)\w*")',
    re.DOTALL,
)


def find_dot() -> str | None:
    return shutil.which("dot")


def require_dot() -> str:
    if (program := find_dot()) is None:
        raise ReportError(
            "SVG needs Graphviz's dot program, which is not on PATH. Install Graphviz, "
            "or save as .html and export the picture from that page."
        )
    return program


def to_svg(report: Report, *, timeout: float = 120) -> str:
    # Not `Digraph.pipe`, which cannot time out and prints dot's warnings.
    command = [require_dot(), "-Tsvg"]
    source = to_graphviz(report).source.encode("utf-8")
    try:
        result = subprocess.run(command, input=source, capture_output=True, timeout=timeout)
    except subprocess.TimeoutExpired:
        raise ReportError(f"Graphviz's dot did not finish within {timeout:g} s.") from None
    except OSError as error:
        raise ReportError(f"Graphviz's dot could not be started: {error}.") from None
    drawing = result.stdout.decode("utf-8", "replace")
    if result.returncode or "<svg" not in drawing:
        complaint = result.stderr.decode("utf-8", "replace").strip().partition("\n")[0]
        reason = complaint.strip()[:200] or f"exit status {result.returncode}"
        raise ReportError(f"Graphviz's dot failed: {reason}")
    return f'<svg font-family="{FONT}"' + _CLUTTER.sub("", drawing.partition("<svg")[2])
