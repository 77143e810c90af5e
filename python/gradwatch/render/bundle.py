"""A report as one Jupyter output, from which each front end takes the richest form it knows."""

import json
from typing import Any, Literal

from gradwatch.format.packing import pack
from gradwatch.format.types import MIME_TYPE, Report
from gradwatch.render.html import MAX_PICTURE_BYTES, to_html
from gradwatch.render.text import to_fallback, to_text
from gradwatch.wording import say

View = Literal["auto", "static", "text"]

# The picture gets what the data leaves of this, so that the whole output stays under 1 MB.
_DATA_AND_PICTURE_BYTES = 900_000
_OUTPUT_INDENT = 6


def to_bundle(report: Report, view: View = "auto") -> dict[str, Any]:
    if "quiz" in report and view == "auto":
        return {"text/plain": to_fallback(report), MIME_TYPE: pack(report)}
    bundle: dict[str, Any] = {"text/plain": to_text(report)}
    if view == "static":
        bundle["text/html"] = to_html(report)
    elif view == "auto":
        stored = pack(report)
        room = min(MAX_PICTURE_BYTES, _DATA_AND_PICTURE_BYTES - notebook_bytes(stored))
        bundle["text/html"] = to_html(report, max_picture_bytes=room)
        bundle[MIME_TYPE] = stored
    elif view != "text":
        raise ValueError(say("misuse.view", view=view))
    return bundle


def notebook_bytes(data: object) -> int:
    """About what `data` adds to a notebook file, where each value gets an indented line."""
    text = json.dumps(data, indent=1)
    return len(text) + _OUTPUT_INDENT * text.count("\n")
