"""Read-only access to a report's findings, by attribute or by key."""

import copy
from collections.abc import Iterator
from typing import Any

from gradwatch.render.prose import plain
from gradwatch.trace.format import Json


class Fields:
    """An object of the report format. It is no `Mapping`, because `values` is a field's name."""

    __slots__ = ("_fields",)

    def __init__(self, fields: Json) -> None:
        self._fields = fields

    def __getitem__(self, name: str) -> Any:
        return _read_only(self._fields[name])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._fields:
            raise AttributeError(f"{type(self).__name__} has no field {name!r}")
        return self[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._fields]

    def __eq__(self, other: object) -> bool:
        return self._fields == (other._fields if isinstance(other, Fields) else other)

    def __repr__(self) -> str:
        return repr(self._fields)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self._fields else default

    def to_dict(self) -> Json:
        return copy.deepcopy(self._fields)


class Finding(Fields):
    """One stale tensor or related error: `finding.kind`, `finding.writes[0].site.line`.

    docs/report-format.md lists the fields.
    """

    __slots__ = ()

    @property
    def is_alarm(self) -> bool:
        return bool(self.kind != "latent")

    @property
    def quiet(self) -> bool:
        return bool(self.get("quiet"))

    @property
    def message(self) -> str | None:
        """PyTorch's own message, if it raised."""
        return self._fields.get("message")

    def __repr__(self) -> str:
        return f"<Finding {self.kind}: {plain(self.headline)}>"


def _read_only(value: Any) -> Any:
    if isinstance(value, dict):
        return Fields(value)
    if isinstance(value, list):
        return [_read_only(item) for item in value]
    return value
