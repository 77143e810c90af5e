"""A project's settings: the table `[tool.gradwatch]` of its pyproject.toml."""

import tomllib
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from gradwatch.errors import SettingsError
from gradwatch.wording import say


def _key(field: str) -> str:
    return field.replace("_", "-")


class Settings(BaseModel):
    """A field is a key, with `-` for `_`. Its `[settings.expected]` sentence says what it takes."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, alias_generator=_key)

    ignore: list[Annotated[str, Field(min_length=1)]] = []
    tolerance: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.0


def read_settings(folder: Path | None = None) -> Settings:
    """Those of the nearest pyproject.toml that has any, from `folder` or the working one up."""
    start = (folder or Path()).resolve()
    for path in (above / "pyproject.toml" for above in (start, *start.parents)):
        if (table := _table_in(path)) is not None:
            try:
                return Settings.model_validate(table)
            except ValidationError as error:
                raise SettingsError(_complaint(path, table, error)) from None
    return Settings()


def _table_in(path: Path) -> Any:
    try:
        # A flaw in a file that never mentions gradwatch must not stop it.
        if not path.is_file() or b"gradwatch" not in (content := path.read_bytes()):
            return None
        return tomllib.loads(content.decode("utf-8-sig")).get("tool", {}).get("gradwatch")
    except (OSError, ValueError) as error:
        raise SettingsError(say("settings.unreadable", path=path, reason=error)) from None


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
