"""Reports on disk: reading with errors that name the cause, and writing all or nothing."""

import contextlib
import json
import os
import re
import uuid
from importlib import resources
from pathlib import Path
from typing import Any, cast

from gradwatch.errors import ReportError
from gradwatch.format.packing import pack, unpack
from gradwatch.format.types import PACKED_VERSION, Report

# What is left where the parser stops, if the text ends inside a literal, number or escape.
_UNFINISHED_TOKEN = re.compile(r"(t|tr|tru|f|fa|fal|fals|n|nu|nul|-|\.|\\?u[0-9a-fA-F]{0,4})?\s*")


def schema() -> dict[str, Any]:
    """The JSON Schema of a report."""
    text = resources.files(__package__).joinpath("report.schema.json").read_text(encoding="utf-8")
    document: dict[str, Any] = json.loads(text)
    return document


def to_json(report: Report) -> str:
    return json.dumps(pack(report), ensure_ascii=False, separators=(",", ":")) + "\n"


def read_report(path: Path) -> Report:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise ReportError(f"Cannot read {path}: {_reason(path, error)}.") from None
    return validate(_parse(content, str(path)), str(path))


def validate(data: object, name: str = "The data") -> Report:
    """`data` as a report, unpacked. If it is none, a `ReportError` that starts with `name`."""
    if isinstance(data, dict) and "nbformat" in data:
        raise ReportError(f"{name} is a notebook, not a gradwatch report.")
    if not isinstance(data, dict) or type(data.get("schema")) is not int:
        raise ReportError(f'{name} is not a gradwatch report: it has no "schema" number.')
    if data["schema"] > PACKED_VERSION:
        raise ReportError(
            f"{name} has report format {data['schema']}, which is newer than this gradwatch "
            f"reads (up to {PACKED_VERSION}). Upgrade gradwatch to open it."
        )
    if "findings" not in data:
        raise ReportError(f'{name} is not a gradwatch report: it has no "findings".')
    from gradwatch.format.checking import check  # slow to import, and only loading needs it

    try:
        report = unpack(data)
        check(report)
    except ValueError as error:
        raise ReportError(f"{name} is a damaged report: {error}.") from None
    return cast(Report, report)


def write_atomically(path: Path, text: str) -> None:
    """Replace the file in one step, so that a failure leaves what was there before."""
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".gradwatch-{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            # An undecodable file name holds lone surrogates, which UTF-8 cannot encode.
            file.write(text.encode("utf-8", "backslashreplace"))
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except OSError as error:
        raise ReportError(f"Cannot save {path}: {_reason(path, error)}.") from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _reason(path: Path, error: OSError) -> str:
    # Windows reports a folder as a lack of permission.
    return "it is a folder" if os.path.isdir(path) else (error.strerror or str(error)).lower()


def _parse(content: bytes, name: str) -> Any:
    truncated = f"{name} is truncated: it ends after {len(content):,} bytes, inside the report."
    # PowerShell redirects as UTF-16, and Notepad may add a byte order mark.
    encoding = json.detect_encoding(content)
    try:
        text = content.decode(encoding).strip()
    except UnicodeDecodeError as error:
        if error.reason in ("unexpected end of data", "truncated data"):
            raise ReportError(truncated) from None
        raise ReportError(
            f"{name} is not JSON in UTF-8 or UTF-16: byte {error.start:,} cannot be decoded."
        ) from None
    if not text:
        raise ReportError(f"{name} is empty.")
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        if text.startswith("{") and _ran_out_of_text(error):
            raise ReportError(truncated) from None
        if text.startswith("<"):
            raise ReportError(
                f"{name} is not JSON. It looks like HTML or SVG, which a browser opens."
            ) from None
        raise ReportError(
            f"{name} is not JSON: {error.msg.removesuffix(' at').lower()} "
            f"at line {error.lineno}, column {error.colno}."
        ) from None
    except (RecursionError, ValueError) as error:
        raise ReportError(f"{name} is not a gradwatch report: {error}.") from None


def _ran_out_of_text(error: json.JSONDecodeError) -> bool:
    if error.msg.startswith("Unterminated string"):
        return True
    return error.msg != "Extra data" and bool(_UNFINISHED_TOKEN.fullmatch(error.doc, error.pos))
