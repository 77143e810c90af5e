"""The texts that a file has had, and which of them a piece of code came from."""

import contextlib
import linecache
import os
import sys
import tokenize
from collections.abc import Iterable, Iterator, Mapping
from enum import StrEnum
from functools import cache, cached_property, lru_cache
from types import CodeType
from typing import Any

from gradwatch.trace import loaded
from gradwatch.trace.bytecode import Listing, Placement
from gradwatch.trace.frames import all_frames, is_users_file
from gradwatch.trace.incident import Incident

_MOST_TEXTS = 8
_texts: dict[str, list[str]] = {}
"""Oldest first."""
_stamps: dict[str, tuple[int, int, int]] = {}


class Outdated(StrEnum):
    """Why code older than its file ran."""

    NOT_RELOADED = "not_reloaded"
    OLD_OBJECT = "old_object"
    """The module was reloaded, but something made before that still has the old code."""
    SCRIPT = "script"


def remember_files(filenames: Iterable[str] = ()) -> None:
    """Keep the text of these files and of the user's modules, which may be edited at any time."""
    modules = tuple(map(id, list(sys.modules.values())))
    for filename in {*filter(is_users_file, filenames), *_users_modules(modules)}:
        _read(filename)


def files_in(incidents: Iterable[Incident]) -> Iterator[str]:
    """They include files that are no module, such as one that `%run` ran."""
    for one in incidents:
        parts = (one.save, one.node, one.backward and one.backward.run, *one.writes)
        for call in filter(None, (one.refused, *(part.call for part in parts if part))):
            yield from (code.co_filename for code, _ in all_frames(call.frames, call.scope))


@lru_cache(maxsize=1)
def _users_modules(identities: tuple[int, ...]) -> list[str]:
    return [name for name, _ in loaded.modules() if name.endswith(".py") and is_users_file(name)]


def _read(filename: str) -> str | None:
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        status = os.stat(filename)
        stamp = status.st_mtime_ns, status.st_ctime_ns, status.st_size
        if _stamps.get(filename) != stamp:
            with tokenize.open(filename) as file:
                text = file.read().removesuffix("\n") + "\n"
            earlier = [old for old in _texts.get(filename, ()) if old != text]
            # The first is the likeliest to be loaded still.
            _texts[filename] = [*earlier[:1], *earlier[1:][2 - _MOST_TEXTS :], text]
            _stamps[filename] = stamp
        return _texts[filename][-1]
    return None


@cache
def process_start() -> float:
    import psutil

    with contextlib.suppress(psutil.Error, OSError):
        return float(psutil.Process().create_time())
    return 0.0


def _is_from_compiler(code: CodeType) -> bool:
    """No text compiles to what `torch.compile` makes of a function, but it keeps the lines."""
    names = (code.co_name, *code.co_names)
    return any(name.startswith(("torch_dynamo_", "__compiled_fn", "__resume_at")) for name in names)


_listing = lru_cache(maxsize=32)(Listing)


class Versions:
    """One file, as a report finds it."""

    def __init__(self, filename: str) -> None:
        self._filename = filename
        cached = linecache.cache.get(filename, ())
        # An entry with no time is no copy of a file: a shell has put a cell's text there.
        is_given = len(cached) == 4 and cached[1] is None
        self._on_disk = None if is_given else _read(filename)
        known = [] if is_given else _texts.get(filename, [])[::-1]
        if known and len(cached) == 4:  # a traceback may have read an older text
            known.append("".join(cached[2]))
        self._texts = list(dict.fromkeys(known)) or ["".join(linecache.getlines(filename))]
        self._is_certain = not known or (len(self._texts) == 1 and self._is_older_than_process())

    @cached_property
    def loaded_text(self) -> str:
        """The text of the functions that the module has now. Empty if that is not known."""
        return next((text for text in self._texts if self._is_certain or self._is_loaded(text)), "")

    def text_of(self, code: CodeType) -> tuple[str, Placement]:
        """The text is empty if none that is known compiles to this code."""
        unmoved = Placement(code.co_firstlineno, {})
        if self._is_certain or (_is_from_compiler(code) and self._has_not_moved()):
            return self._texts[0], unmoved
        name = next((name for name, own in self._functions if own is code), code.co_qualname)
        for text in filter(None, dict.fromkeys([self.loaded_text, *self._texts])):
            if placement := _listing(text).place(code, name):
                return text, placement
        return "", unmoved

    def outdated(self, text: str) -> Outdated | None:
        """None if `text` is what both the file and the module have now."""
        is_reloaded = self.loaded_text == self._on_disk
        if self._is_certain or self._on_disk is None or (is_reloaded and text == self._on_disk):
            return None
        if self.module in (None, "__main__"):
            return Outdated.SCRIPT
        defined = [_listing(self._on_disk).defines(name) for name, _ in self._functions]
        is_reloaded = is_reloaded and bool(defined) and all(defined)
        return Outdated.OLD_OBJECT if is_reloaded else Outdated.NOT_RELOADED

    @property
    def module(self) -> str | None:
        return next((str(variables.get("__name__")) for variables in self._modules), None)

    @cached_property
    def _modules(self) -> list[Mapping[str, Any]]:
        return [variables for name, variables in loaded.modules() if name == self._filename]

    @cached_property
    def _functions(self) -> list[tuple[str, CodeType]]:
        return [found for variables in self._modules for found in loaded.functions(variables)]

    def _is_loaded(self, text: str) -> bool:
        # A function that was deleted from the file stays in the module after a reload.
        listing = _listing(text)
        defined = [(name, code) for name, code in self._functions if listing.defines(name)]
        is_python = listing.defines("<module>")
        return is_python and all(listing.place(code, name) for name, code in defined)

    def _has_not_moved(self) -> bool:
        listing = _listing(self._texts[0])
        placements = (listing.place(code, name) for name, code in self._functions)
        return len(self._texts) == 1 and all(one and not one.spans for one in placements)

    def _is_older_than_process(self) -> bool:
        changed = max(_stamps[self._filename][:2]) / 1e9
        return changed < process_start()
