"""Checking data against the report's types."""

import reprlib
from typing import Any

from pydantic import TypeAdapter, ValidationError

from gradwatch.format.types import Report

_REPORT = TypeAdapter(Report)


def check(data: dict[str, Any]) -> None:
    """Raise a `ValueError` that locates the first flaw, if there is one."""
    try:
        _REPORT.validate_python(data, strict=True, context=data)
    except ValidationError as error:
        flaw = error.errors()[0]
        path = flaw["loc"]
        if flaw["type"] == "missing":
            path, reason = path[:-1], f"{path[-1]!r} is a required property"
        elif flaw["type"] == "value_error":
            reason = str(flaw["ctx"]["error"])
        else:
            reason = f"{flaw['msg'].replace('Input', 'it')}, not {reprlib.repr(flaw['input'])}"
        place = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)
        raise ValueError(f"at {place.lstrip('.') or 'the top'}, {reason}") from None
    for index, group in enumerate(data["groups"]):
        if group.get("parent", -1) >= index:
            raise ValueError(f"groups[{index}] does not come after its parent")
