"""Reports on disk: reading with errors that name the cause, and writing all or nothing."""

import contextlib
import json
import os
import re
import shutil
import uuid
from importlib import resources
from pathlib import Path
from typing import Any, cast

from gradwatch.errors import ReportError
from gradwatch.format.packing import pack, unpack
from gradwatch.format.types import PACKED_VERSION, Report
from gradwatch.wording import say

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
        raise ReportError(say("loading.failed", path=path, reason=_reason(path, error))) from None
    return validate(_parse(content, str(path)), str(path))


def validate(data: object, name: str = "") -> Report:
    """`data` as a report, unpacked. If it is none, a `ReportError` that starts with `name`."""
    name = name or say("loading.data")
    if isinstance(data, dict) and "nbformat" in data:
        raise ReportError(say("loading.notebook", name=name))
    if not isinstance(data, dict) or type(data.get("schema")) is not int:
        raise ReportError(say("loading.no_schema", name=name))
    if data["schema"] > PACKED_VERSION:
        raise ReportError(
            say("loading.newer", name=name, schema=data["schema"], newest=PACKED_VERSION)
        )
    if "findings" not in data:
        raise ReportError(say("loading.no_findings", name=name))
    from gradwatch.format.checking import check  # slow to import, and only loading needs it

    try:
        report = unpack(data)
        check(report)
    except ValueError as error:
        raise ReportError(say("loading.damaged", name=name, flaw=error)) from None
    return cast(Report, report)


def write_atomically(path: Path, text: str) -> None:
    """Replace the file in one step, so that a failure leaves what was there before."""
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".gradwatch-{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(target, draft)
            # An undecodable file name holds lone surrogates, which UTF-8 cannot encode.
            file.write(text.encode("utf-8", "backslashreplace"))
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except OSError as error:
        raise ReportError(say("saving.failed", path=path, reason=_reason(path, error))) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _reason(path: Path, error: OSError) -> str:
    # Windows reports a folder as a lack of permission.
    return (
        say("saving.is_folder") if os.path.isdir(path) else (error.strerror or str(error)).lower()
    )


def _parse(content: bytes, name: str) -> Any:
    truncated = say("loading.truncated", name=name, size=len(content))
    # PowerShell redirects as UTF-16, and Notepad may add a byte order mark.
    encoding = json.detect_encoding(content)
    try:
        text = content.decode(encoding).strip()
    except UnicodeDecodeError as error:
        if error.reason in ("unexpected end of data", "truncated data"):
            raise ReportError(truncated) from None
        raise ReportError(say("loading.undecodable", name=name, position=error.start)) from None
    if not text:
        raise ReportError(say("loading.empty", name=name))
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        if text.startswith("{") and _ran_out_of_text(error):
            raise ReportError(truncated) from None
        if text.startswith("<"):
            raise ReportError(say("loading.markup", name=name)) from None
        reason = error.msg.removesuffix(" at").lower()
        raise ReportError(
            say("loading.not_json", name=name, reason=reason, line=error.lineno, column=error.colno)
        ) from None
    except (RecursionError, ValueError) as error:
        raise ReportError(say("loading.not_report", name=name, reason=error)) from None


def _ran_out_of_text(error: json.JSONDecodeError) -> bool:
    if error.msg.startswith("Unterminated string"):
        return True
    return error.msg != "Extra data" and bool(_UNFINISHED_TOKEN.fullmatch(error.doc, error.pos))
