"""Writes the JSON Schema, the TypeScript and `Finding`'s attributes from the report's types."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from gradwatch.format import types

ROOT = Path(__file__).resolve().parents[1]
FORMAT = ROOT / "python/gradwatch/format"
LABEXT = ROOT / "labext"
BANNER = "Generated from python/gradwatch/format/types.py by scripts/generate_format.py."
PYTHON_TYPES = {
    "string": "str",
    "integer": "int",
    "number": "float",
    "boolean": "bool",
    "null": "None",
}

Schema = dict[str, Any]


class PlainSchema(GenerateJsonSchema):
    """Fields get no titles, which would each become a TypeScript type."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def json_schema() -> Schema:
    for value in vars(types).values():
        if hasattr(value, "__required_keys__"):
            value.__pydantic_config__ = {"use_attribute_docstrings": True}
    schema = TypeAdapter(types.Report).json_schema(schema_generator=PlainSchema)
    return {"$schema": PlainSchema.schema_dialect, "$comment": BANNER, **schema}


def typescript(schema: Schema) -> str:
    command = ["node", "schema-to-types.mjs", BANNER]
    return subprocess.check_output(command, cwd=LABEXT, input=json.dumps(schema), encoding="utf-8")


def attributes(schema: Schema) -> str:
    """A class for `Finding`, and for each object that it can hold."""
    definitions, wanted = schema["$defs"], ["Finding"]

    def annotation(value: Schema) -> str:
        if name := value.get("$ref", "").rpartition("/")[2]:
            if "properties" not in definitions[name]:
                return annotation(definitions[name])
            if name not in wanted:
                wanted.append(name)
            return name
        if "anyOf" in value:
            return " | ".join(map(annotation, value["anyOf"]))
        if "enum" in value or "const" in value:
            return f"Literal{value.get('enum') or [value['const']]}"
        if "items" in value:
            return f"list[{annotation(value['items'])}]"
        return PYTHON_TYPES[value["type"]]

    lines = [
        f'"""The types of a finding\'s attributes.\n\n{BANNER}\n"""',
        "from __future__ import annotations\n",
        "from typing import Literal\n",
        "from gradwatch.format.fields import Fields",
    ]
    for name in wanted:
        lines += [f"class {name}(Fields):", "    __slots__ = ()"]
        for field, value in definitions[name]["properties"].items():
            remark = "" if field in definitions[name]["required"] else "  # may be absent"
            lines.append(f"    {field}: {annotation(value)}{remark}")
    command = [sys.executable, "-m", "ruff", "format", "--stdin-filename", "attributes.py"]
    return subprocess.check_output(command, cwd=ROOT, input="\n".join(lines), encoding="utf-8")


def generated_files() -> dict[Path, str]:
    schema = json_schema()
    return {
        FORMAT / "report.schema.json": json.dumps(schema, indent=2, ensure_ascii=False) + "\n",
        FORMAT / "attributes.py": attributes(schema),
        LABEXT / "src/viewer/report.ts": typescript(schema),
    }


if __name__ == "__main__":
    for path, text in generated_files().items():
        path.write_text(text, encoding="utf-8", newline="\n")
