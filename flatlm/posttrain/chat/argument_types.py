"""Gives the arguments of a tool call the types in the tool's JSON schema, however the model spelled them."""

import contextlib
import json
import sys
from typing import Any

from flatlm.posttrain.chat.messages import function_of, structured

Tools = list[dict[str, Any]]  # JSON schemas
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as Jinja writes them
TYPES = {"string": str, "integer": int, "number": float, "boolean": bool, "array": list, "object": dict}
TYPES |= {"null": type(None)}


def alternatives(schema: Any) -> list[dict[str, Any]]:
    """Returns a schema of a single type for each type that `schema` allows, or none if it allows any value."""
    if not isinstance(schema, dict):
        return []
    names = schema["type"] if isinstance(schema.get("type"), list) else [schema.get("type")]
    found = [schema | {"type": name} for name in names if isinstance(name, str) and name in TYPES]
    found += [option for part in schema.get("anyOf") or schema.get("oneOf") or [] for option in alternatives(part)]
    return [*found, {"type": "null"}] if found and schema.get("nullable") else found


def readings(value: Any, from_tags: bool) -> list[Any]:
    """Returns what a value may stand for, the likeliest first. Between tags, 7 and "7" look the same."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError, TypeError, RecursionError):
            parsed = structured(value)
            parsed = json.loads(PYTHON_WORDS.get(value.strip(), value)) if parsed is value else parsed
            parsed = json.loads(json.dumps(parsed, allow_nan=False))  # only what JSON can hold
            if not isinstance(parsed, str):
                return [*readings(parsed, False), value] if from_tags else [value, *readings(parsed, False)]
    elif type(value) is int and abs(value) <= sys.float_info.max:
        return [value, float(value)]
    elif type(value) is float and value.is_integer():
        return [value, int(value)]
    return [value]


def typed(value: Any, schema: Any, from_tags: bool = False) -> Any:
    """Returns `value` as a type that `schema` allows. Raises ValueError if it can be none of them."""
    options = alternatives(schema)
    for reading in readings(value, from_tags):
        for option in (option for option in options if type(reading) is TYPES[option["type"]]):
            with contextlib.suppress(ValueError):
                if isinstance(reading, list):
                    return [typed(item, option.get("items")) for item in reading]
                if isinstance(reading, dict):
                    fields, others = option.get("properties") or {}, option.get("additionalProperties")
                    return {key: typed(item, fields.get(key, others)) for key, item in reading.items()}
                return reading
    names = [option["type"] for option in options]
    if "string" in names and isinstance(value, int | float):
        return json.dumps(value)
    if names:
        raise ValueError(f"must be of type {' or '.join(names)}")
    return value


def typed_arguments(
    name: str, arguments: dict[str, Any], tools: Tools, from_tags: bool = False
) -> tuple[dict[str, Any], list[str]]:
    """Returns the arguments with their types, and a sentence on each that cannot have its type and stays as it was."""
    schema = next((tool for tool in map(function_of, tools) if tool.get("name") == name), {}).get("parameters") or {}
    converted, problems = dict(arguments), []
    for key, value in arguments.items():
        try:
            converted[key] = typed(value, (schema.get("properties") or {}).get(key), from_tags)
        except ValueError as error:
            if value is not None or key in schema.get("required", []):  # as for `limit: int = None`
                problems.append(f"Argument {key} {error}.")
    return converted, problems
