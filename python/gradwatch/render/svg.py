"""A report's graph as SVG, laid out by Graphviz's `dot` program."""

import re
import shutil
import subprocess

from gradwatch.errors import ReportError
from gradwatch.format.types import (
    Report,
)
from gradwatch.render.dot import FONT, to_graphviz
from gradwatch.wording import say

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
        raise ReportError(say("graphviz.missing"))
    return program


def to_svg(report: Report, *, timeout: float = 120) -> str:
    # Not `Digraph.pipe`, which cannot time out and prints dot's warnings.
    command = [require_dot(), "-Tsvg"]
    source = to_graphviz(report).source.encode("utf-8")
    try:
        result = subprocess.run(command, input=source, capture_output=True, timeout=timeout)
    except subprocess.TimeoutExpired:
        raise ReportError(say("graphviz.timeout", seconds=timeout)) from None
    except OSError as error:
        raise ReportError(say("graphviz.not_started", reason=error)) from None
    drawing = result.stdout.decode("utf-8", "replace")
    if result.returncode or "<svg" not in drawing:
        complaint = result.stderr.decode("utf-8", "replace").strip().partition("\n")[0]
        reason = complaint.strip()[:200] or say("graphviz.status", status=result.returncode)
        raise ReportError(say("graphviz.failed", reason=reason))
    return f'<svg font-family="{FONT}"' + _CLUTTER.sub("", drawing.partition("<svg")[2])
