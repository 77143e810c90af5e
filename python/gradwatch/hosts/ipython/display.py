"""Showing a report in whichever front end IPython has."""

import sys
from typing import Any

from IPython.display import display

from gradwatch.render.bundle import to_bundle
from gradwatch.render.text import to_text
from gradwatch.report import Report


def has_rich_output(shell: Any) -> bool:
    return hasattr(shell, "kernel")


def _loads_no_extension(shell: Any) -> bool:
    # Kaggle has Colab's package too, so only the shell's own class tells.
    is_colab = type(shell).__module__.startswith("google.colab.")
    return is_colab or "__vsc_ipynb_file__" in shell.user_ns


def _show_widget(report: Report, view: str) -> None:
    """A widget lives only with its kernel, so a saved notebook needs the other forms beside it."""
    data, metadata = report.widget()._repr_mimebundle_()
    stored = report.to_dict()
    if view == "auto":
        lasting = to_bundle(stored)
    else:  # the widget's own text keeps a quiz's answer back
        lasting = {} if "quiz" in stored else to_bundle(stored, "static")
    display(data | lasting, metadata=metadata, raw=True)


def show(shell: Any, report: Report, view: str = "auto") -> None:
    if view == "widget" or (view == "auto" and _loads_no_extension(shell)):
        _show_widget(report, view)
    elif view == "auto" and not has_rich_output(shell) and sys.stdout.isatty():
        print(to_text(report.to_dict(), colour=True))
    else:
        display(to_bundle(report.to_dict(), view), raw=True)  # type: ignore[arg-type]


class EarlyAlarm:
    """Shows a silent alarm while its cell still runs, and withdraws it for the final report."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._handle: Any = None

    def show(self, report: Report) -> None:
        if has_rich_output(self._shell):
            self._handle = display(to_bundle(report.to_dict(), "text"), raw=True, display_id=True)
        else:
            print(f"gradwatch: {report.headline}", file=sys.stderr)

    def withdraw(self) -> None:
        if self._handle:
            self._handle.update({"text/plain": ""}, raw=True)
