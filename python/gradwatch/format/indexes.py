"""The mark on an integer of the format that points into one of the report's tables."""

from dataclasses import dataclass
from typing import Any

from gradwatch.wording import say


@dataclass(frozen=True)
class IndexInto:
    """pydantic asks it how to check the integer, and what the JSON Schema says of it."""

    table: str

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        from pydantic_core import core_schema

        return core_schema.with_info_before_validator_function(self._check, handler(source))

    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> Any:
        return handler(schema) | {"minimum": 0, "indexInto": self.table}

    def _check(self, index: object, info: Any) -> object:
        if type(index) is not int or index < 0:
            raise ValueError(say("flaw.not_index", index=index))
        rows = info.context.get(self.table)
        if isinstance(rows, list) and index >= len(rows):
            raise ValueError(say("flaw.dangling", table=self.table, index=index, count=len(rows)))
        return index
