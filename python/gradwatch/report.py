"""The result of a watch, and the ways to show, save and load it.

The renderers that need a large library are imported on first use.
"""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gradwatch.errors import ReportError
from gradwatch.finding import Finding
from gradwatch.format import types as fmt
from gradwatch.format.files import read_report, to_json, write_atomically
from gradwatch.render.prose import plain
from gradwatch.wording import say

if TYPE_CHECKING:
    import graphviz

StrPath = str | os.PathLike[str]


class Report:
    """What gradwatch found. It is plain data, and keeps no tensor alive."""

    def __init__(self, data: fmt.Report) -> None:
        self._data = data

    @property
    def status(self) -> fmt.Status:
        """`error`, `silent`, `related`, `nan`, `stopped`, `incomplete` or `clean`."""
        return self._data["status"]

    @property
    def headline(self) -> str:
        return self._data["headline"]

    @property
    def notices(self) -> list[str]:
        """What was not recorded or was left out."""
        return list(self._data["notices"])

    @property
    def findings(self) -> list[Finding]:
        """Every finding, with the one that PyTorch raised first."""
        return [Finding(finding) for finding in self._data["findings"]]

    @property
    def alarms(self) -> list[Finding]:
        """The findings that broke a backward pass or changed a gradient."""
        return [finding for finding in self.findings if finding.is_alarm]

    def assert_clean(self, *, allow_incomplete: bool = False) -> None:
        """Raise `AssertionError`, with the diagnosis, unless the report is an all-clear.

        A recording with a hole proves nothing, so it fails too unless `allow_incomplete` is set.
        """
        __tracebackhide__ = True  # pytest then points at the caller
        if self.status != "clean" and not (allow_incomplete and self.status == "incomplete"):
            raise AssertionError(str(self))

    def to_dict(self) -> fmt.Report:
        """A copy of the data, in the format that docs/report-format.md describes."""
        data: fmt.Report = json.loads(json.dumps(self._data))
        return data

    def to_graphviz(self) -> "graphviz.Digraph":
        """The graph, folded around the fault. Only rendering it needs the `dot` program."""
        from gradwatch.render.dot import to_graphviz

        return to_graphviz(self._data)

    def widget(self) -> Any:
        """The interactive viewer as an ipywidget."""
        from gradwatch.render.widget import make_widget

        return make_widget(self._data)

    def save(self, path: StrPath) -> Path:
        """Write `.json`, `.html` (the viewer in one offline page), `.svg` or `.dot`."""
        target = check_save_path(path)
        write_atomically(target, _FORMATS[target.suffix.lower()](self._data))
        return target

    def __str__(self) -> str:
        from gradwatch.render.text import to_text

        return to_text(self._data)

    def __repr__(self) -> str:
        return f"<Report {self.status}: {plain(self.headline)}>"

    def _repr_mimebundle_(self, include: object = None, exclude: object = None) -> dict[str, Any]:
        from gradwatch.render.bundle import to_bundle

        return to_bundle(self._data, "auto")


def load(path: StrPath) -> Report:
    """Read a report that was saved as JSON. A `ReportError` says why a file cannot be read."""
    return Report(read_report(Path(os.path.expanduser(path))))


def check_save_path(path: StrPath) -> Path:
    """Raise a `ReportError` now if a report could not be saved to `path` later."""
    target = Path(os.path.expanduser(path))
    extension = target.suffix.lower()
    obstacles = {
        "is_folder": os.path.isdir(target),
        "extension": extension not in _FORMATS,
        "no_folder": not os.path.isdir(target.parent),
        "read_only": not os.access(target.parent, os.W_OK),
    }
    if obstacle := next(filter(obstacles.get, obstacles), None):
        reason = say(f"saving.{obstacle}", folder=target.parent)
        raise ReportError(say("saving.failed", path=target, reason=reason))
    if extension == ".svg":
        from gradwatch.render.svg import require_dot

        require_dot()
    return target


def _to_page(data: fmt.Report) -> str:
    from gradwatch.render.page import to_page

    return to_page(data)


def _to_svg(data: fmt.Report) -> str:
    from gradwatch.render.svg import to_svg

    return to_svg(data)


def _to_dot(data: fmt.Report) -> str:
    return str(Report(data).to_graphviz().source)


_FORMATS: dict[str, Callable[[fmt.Report], str]] = {
    ".json": to_json,
    ".html": _to_page,
    ".htm": _to_page,
    ".svg": _to_svg,
    ".dot": _to_dot,
    ".gv": _to_dot,
}
