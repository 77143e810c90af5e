"""Writing the repaired files: all of them whole, or none."""

import contextlib
import os
import shutil
import signal
import stat
import sys
import tempfile
import threading
from collections.abc import Iterator
from importlib.util import cache_from_source
from pathlib import Path

from gradwatch.errors import GradwatchError
from gradwatch.wording import say


def shown(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def check_unchanged(originals: dict[Path, bytes]) -> None:
    """What the runs have shown holds only for the text that they ran."""
    for path, content in originals.items():
        # A module that the program writes to a temporary folder is gone by now.
        if path.exists() and path.read_bytes() != content:
            raise GradwatchError(say("repair.error.changed", file=shown(path)))


def check_writable(path: Path) -> None:
    if path.is_dir():
        raise GradwatchError(say("repair.error.is_folder", file=shown(path)))
    if not path.parent.is_dir():
        raise GradwatchError(say("repair.error.no_folder", file=shown(path)))
    for needed in filter(Path.exists, (path, path.parent)):
        # Replacing a file needs no permission on it, and root needs none at all.
        marked = needed.stat().st_mode & (stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH)
        if not (marked and os.access(needed, os.W_OK)):
            key = "repair.error.read_only" if needed is path else "repair.error.read_only_folder"
            raise GradwatchError(say(key, file=shown(path)))


def write_sources(contents: dict[Path, bytes], originals: dict[Path, bytes]) -> None:
    for path in contents:
        if not path.exists():
            raise GradwatchError(say("repair.error.changed", file=shown(path)))
        check_writable(path)
    with contextlib.ExitStack() as cleanup:
        # The old text is put by as well, so that going back needs no room on the disk.
        new = {path: _beside(path, content, cleanup) for path, content in contents.items()}
        old = {path: _beside(path, originals[path], cleanup) for path in contents}
        check_unchanged(originals)
        with _uninterrupted(), contextlib.ExitStack() as undo:
            for path in contents:
                with _naming(path):
                    new[path].replace(path)
                undo.callback(old[path].replace, path)
            undo.pop_all()
    for path in contents:
        # Python trusts a .pyc file if the size and the second are the same, and some always.
        with contextlib.suppress(OSError):
            os.remove(cache_from_source(str(path)))


def write_patch(path: Path, patch: bytes) -> None:
    with contextlib.ExitStack() as cleanup, _naming(path):
        path.touch()  # for its mode
        _beside(path, patch, cleanup).replace(path)


def _beside(path: Path, content: bytes, cleanup: contextlib.ExitStack) -> Path:
    """A temporary file that can take the place of `path`."""
    with _naming(path):
        handle, name = tempfile.mkstemp(prefix=".gradwatch-", suffix=".tmp", dir=path.parent)
        cleanup.callback(Path(name).unlink, missing_ok=True)
        with open(handle, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(handle)
        if sys.platform != "win32":
            with contextlib.suppress(PermissionError):  # only root may give a file away
                os.chown(name, path.stat().st_uid, path.stat().st_gid)
        shutil.copymode(path, name)
    return Path(name)


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = (error.strerror or str(error)).lower()
        raise GradwatchError(say("repair.error.write", file=shown(path), reason=reason)) from None


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Ctrl-C comes too late once the first file is in place."""
    with contextlib.ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                restore.callback(signal.signal, number, signal.signal(number, signal.SIG_IGN))
        yield
