"""Read-only access to an object of the format, by attribute or by key."""

import copy
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any


class Fields:
    """An object of the report format. It is no `Mapping`, because `values` is a field's name."""

    __slots__ = ("_fields",)

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self._fields = fields

    def __getitem__(self, name: str) -> Any:
        return _read_only(self._fields[name])

    if not TYPE_CHECKING:  # a type checker would take any misspelt name for a field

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

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(dict(self._fields))


def _read_only(value: Any) -> Any:
    if isinstance(value, dict):
        return Fields(value)
    if isinstance(value, list):
        return [_read_only(item) for item in value]
    return value
