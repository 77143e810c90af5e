"""The edits as a unified diff, for `git apply` and `patch -p1`, or for a person."""

import difflib
import os
from importlib.util import decode_source
from io import BytesIO
from pathlib import Path

_NO_LINE_END = b"\n\\ No newline at end of file\n"


def root_of(contents: dict[Path, bytes]) -> Path:
    """Where to apply the patch: neither tool follows `..`, so it may lie above this folder."""
    return Path(os.path.commonpath([Path.cwd(), *(path.parent for path in contents)]))


def as_patch(contents: dict[Path, bytes], originals: dict[Path, bytes]) -> bytes:
    """In each file's own encoding and line ends, since both tools compare bytes."""
    root = root_of(contents)
    lines = (
        line
        for path, content in contents.items()
        for line in _diff(path.relative_to(root), originals[path], content)
    )
    return b"".join(line if line.endswith(b"\n") else line + _NO_LINE_END for line in lines)


def as_text(contents: dict[Path, bytes], originals: dict[Path, bytes]) -> list[str]:
    def in_utf8(files: dict[Path, bytes]) -> dict[Path, bytes]:
        texts = {path: b"\n".join([*files[path].splitlines(), b""]) for path in contents}
        return {path: decode_source(text).encode() for path, text in texts.items()}

    patch = as_patch(in_utf8(contents), in_utf8(originals))
    return [line.decode(errors="replace") for line in patch.splitlines()]


def _diff(path: Path, old: bytes, new: bytes) -> list[bytes]:
    name = os.fsencode(path.as_posix())
    name += b"\t" if b" " in name else b""  # which tells `patch` where the name ends
    lines = BytesIO(old).readlines(), BytesIO(new).readlines()
    return list(difflib.diff_bytes(difflib.unified_diff, *lines, b"a/" + name, b"b/" + name))
