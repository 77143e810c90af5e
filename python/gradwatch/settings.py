"""A project's settings: the table `[tool.gradwatch]` of its pyproject.toml."""

import os
import re
import tomllib
from collections.abc import Collection
from difflib import get_close_matches
from fnmatch import fnmatch
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, ValidationError

from gradwatch.errors import SettingsError
from gradwatch.wording import say

_PATTERN = re.compile(r"(\./)?(.*?)/?(?:::?(?:(\d+)(?:-(\d+))?|([\w.]+)))?", re.DOTALL)
"""A path, and perhaps a line, a range of lines or a function."""


def _key(field: str) -> str:
    return field.replace("_", "-")


class Settings(BaseModel):
    """A field is a key, with `-` for `_`. Its `[settings.expected]` sentence says what it takes."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, alias_generator=_key)

    ignore: list[Annotated[str, Field(min_length=1)]] = []
    tolerance: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.0
    copy_budget_mb: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    own: list[str] = []
    _folder: Path | None = PrivateAttr(None)

    def ignores(self, filename: str, lines: Collection[int], function: str) -> bool:
        """A path starts at the project's folder, or at the one that packages are installed in."""
        if not self.ignore:
            return False
        path = Path(filename).resolve()
        *site, installed = re.split("(?:site|dist)-packages/", path.as_posix())
        is_own = not site and self._folder and path.is_relative_to(self._folder)
        short = [installed] if site else [path.name] if is_own else []
        from_folder = _from(self._folder, path) if self._folder else ""
        for match in filter(None, map(_PATTERN.fullmatch, self.ignore)):
            anchor, pattern, first, last, part = match.groups("")
            trials = [(name, pattern) for name in (() if anchor else (path.as_posix(), *short))]
            if self._folder:
                trials.append((from_folder, _from(self._folder, Path(pattern or "*"))))
            if any(fnmatch(name, one) or fnmatch(name, f"{one}/*") for name, one in trials):
                is_named = not part or f".{part}." in f".{function}."
                is_near = first and any(int(first) <= line <= int(last or first) for line in lines)
                if is_near if first else is_named:
                    return True
        return False


def _from(folder: Path, path: Path) -> str:
    """Relative to the folder where it lies within, with links and `..` followed."""
    whole = (folder / path).resolve()
    return (whole.relative_to(folder) if whole.is_relative_to(folder) else whole).as_posix()


def read_settings(*folders: Path, caller: str | None = None) -> Settings:
    """Those of the nearest pyproject.toml that has any.

    It is looked for above these folders, then the working one, and then the caller's file.
    """
    last = [Path(caller).parent] if caller and os.path.isabs(caller) else []
    starts = [folder.resolve() for folder in (*folders, *working_folder(), *last)]
    for path in (up / "pyproject.toml" for start in starts for up in (start, *start.parents)):
        if (table := _table_in(path)) is not None:
            try:
                settings = Settings.model_validate(table)
            except ValidationError as error:
                raise SettingsError(_complaint(path, table, error)) from None
            settings._folder = path.parent
            return settings
    return Settings()


def working_folder() -> list[Path]:
    try:
        return [Path.cwd()]
    except FileNotFoundError:  # a kernel can outlive its folder
        return []


def _table_in(path: Path) -> Any:
    try:
        # A flaw in a file that never mentions gradwatch must not stop it.
        if not os.path.isfile(path) or b"gradwatch" not in (content := path.read_bytes()):
            return None
        return _parsed(content).get("tool", {}).get("gradwatch")
    except (OSError, ValueError) as error:
        raise SettingsError(say("settings.unreadable", path=path, reason=error)) from None


@lru_cache(maxsize=8)
def _parsed(content: bytes) -> dict[str, Any]:
    """Under `%gradwatch on` each cell asks, and parsing would be most of what a small one costs."""
    return tomllib.loads(content.decode("utf-8-sig"))


def _complaint(path: Path, table: Any, error: ValidationError) -> str:
    if not (location := error.errors()[0]["loc"]):
        return say("settings.no_table", path=path)
    key, known = str(location[0]), [_key(field) for field in Settings.model_fields]
    if key in known:
        expected = say(f"settings.expected.{key}")
        return say("settings.bad", path=path, name=key, expected=expected, given=repr(table[key]))
    if near := get_close_matches(key, known, n=1):
        return say("settings.misspelt", path=path, name=key, near=near[0])
    return say("settings.unknown", path=path, name=key, known=", ".join(known))
