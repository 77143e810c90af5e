"""Checking data against the report's types."""

import reprlib
from typing import Any

from pydantic import TypeAdapter, ValidationError

from gradwatch.format.types import Report
from gradwatch.wording import say

_REPORT = TypeAdapter(Report)


def check(data: dict[str, Any]) -> None:
    """Raise a `ValueError` that locates the first flaw, if there is one."""
    try:
        _REPORT.validate_python(data, strict=True, context=data)
    except ValidationError as error:
        flaw = error.errors()[0]
        path = flaw["loc"]
        if flaw["type"] == "missing":
            path, reason = path[:-1], say("flaw.missing", field=path[-1])
        elif flaw["type"] == "value_error":
            reason = str(flaw["ctx"]["error"])
        else:
            wanted = flaw["msg"].replace("Input", "it")
            reason = say("flaw.wrong_type", wanted=wanted, given=reprlib.repr(flaw["input"]))
        place = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)
        raise ValueError(
            say("flaw.at", place=place.lstrip(".") or say("flaw.top"), reason=reason)
        ) from None
    for index, group in enumerate(data["groups"]):
        if group.get("parent", -1) >= index:
            raise ValueError(say("flaw.group_order", index=index))
