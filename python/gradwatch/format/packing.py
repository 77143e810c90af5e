"""Format 2: a large report with its long tables compressed, as files and notebooks hold it."""

import base64
import gzip
import json
import zlib
from typing import Any

from gradwatch.format.types import PACKED_VERSION, SCHEMA_VERSION, Report
from gradwatch.wording import say

LARGEST_PLAIN = 300_000
"""Characters of JSON. A notebook indents it to over twice that."""
_LONG_TABLES = ("nodes", "groups", "tensors", "writes", "steps")


def pack(report: Report) -> dict[str, Any]:
    """The report as it is stored: unchanged, unless it is large."""
    fields = dict(report)
    tables = json.dumps({name: fields.pop(name) for name in _LONG_TABLES}, separators=(",", ":"))
    if len(tables) <= LARGEST_PLAIN:
        return dict(report)
    packed = base64.b64encode(gzip.compress(tables.encode(), compresslevel=6, mtime=0)).decode()
    return fields | {"schema": PACKED_VERSION, "packed": packed}


def unpack(stored: dict[str, Any]) -> dict[str, Any]:
    """Undo `pack`. It raises a `ValueError` if the packed tables are damaged."""
    if stored["schema"] != PACKED_VERSION:
        return stored
    fields: dict[str, Any] = stored | {"schema": SCHEMA_VERSION}
    try:
        fields.update(json.loads(gzip.decompress(base64.b64decode(fields.pop("packed")))))
    except (EOFError, KeyError, OSError, TypeError, ValueError, zlib.error):
        raise ValueError(say("flaw.packing")) from None
    return fields
