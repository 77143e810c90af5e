"""A report's sentences are written once, so whatever shows it speaks their language."""

from collections.abc import Callable
from functools import wraps
from typing import Concatenate, ParamSpec, TypeVar

from gradwatch.format.types import Report
from gradwatch.wording.languages import ENGLISH, speaking

_Options = ParamSpec("_Options")
_Result = TypeVar("_Result")


def language_of(report: Report) -> str:
    return report.get("language", ENGLISH)


def in_its_language(
    render: Callable[Concatenate[Report, _Options], _Result],
) -> Callable[Concatenate[Report, _Options], _Result]:
    @wraps(render)
    def rendered(report: Report, /, *args: _Options.args, **kwargs: _Options.kwargs) -> _Result:
        with speaking(language_of(report)):
            return render(report, *args, **kwargs)

    return rendered
