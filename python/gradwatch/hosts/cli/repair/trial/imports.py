"""Importing the user's files with edits that exist only in memory."""

import linecache
from importlib.machinery import SourceFileLoader
from importlib.util import decode_source
from io import StringIO
from pathlib import Path
from types import CodeType

from gradwatch.trace.frames import is_users_file


def import_patched(patched: dict[Path, bytes]) -> dict[Path, bytes]:
    """Return the table that fills with the user's imported files, as they are on disk."""
    imported: dict[Path, bytes] = {}
    read, cached_code = SourceFileLoader.get_data, SourceFileLoader.get_code

    def get_data(loader: SourceFileLoader, path: str) -> bytes:
        content = read(loader, path)
        if path != loader.path or not is_users_file(path):
            return content
        real = Path(path).resolve()
        imported.setdefault(real, content)
        if real in patched:
            # For the report and for TorchScript. An entry with no time is never reloaded.
            lines = StringIO(decode_source(patched[real])).readlines()
            linecache.cache[path] = (len(patched[real]), None, lines, path)
        return patched.get(real, content)

    def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        if not is_users_file(loader.path):
            return cached_code(loader, name)
        # A .pyc file would hide the edits, or keep them for the user's next run.
        return loader.source_to_code(loader.get_data(loader.path), loader.path)

    for replacement in (get_data, get_code):
        setattr(SourceFileLoader, replacement.__name__, replacement)
    return imported
