"""A reply's structure as a server takes it, and the check that the server kept to it."""

import json
from typing import Any

import jsonschema
from pydantic import JsonValue, TypeAdapter, ValidationError

from stages.core.errors import RowError, first_line
from stages.core.generation import GenerationOptions

_JSON: TypeAdapter[JsonValue] = TypeAdapter(JsonValue)
_FENCE = "```json"  # llama.cpp lets a model write it, and takes it away once the JSON has begun
# What OpenAI's strict mode refuses.
_NOT_STRICT = {"allOf", "oneOf", "not", "if", "dependentRequired", "dependentSchemas", "patternProperties"}


def response_format(options: GenerationOptions) -> dict[str, Any]:
    schema = _schema(options)
    strict = schema.get("type") == "object" and "anyOf" not in schema and _may_be_strict(schema)
    return {"type": "json_schema", "json_schema": {"name": "reply", "strict": strict, "schema": schema}}


def checked(text: str, options: GenerationOptions) -> str:
    """Some servers accept a schema, and ignore it."""
    try:
        jsonschema.validate(value := json.loads(text), _schema(options))
    except (ValueError, RecursionError, jsonschema.ValidationError) as error:
        raise _not_enforced(first_line(error), text, options) from None
    return value["choice"] if options.choices else text


def check_start(text: str, options: GenerationOptions) -> None:
    """A reply that was cut off cannot be validated, but it must be JSON as far as it goes."""
    if _FENCE.startswith(text):
        return
    try:
        _JSON.validate_json(text)
    except ValidationError as error:
        if "EOF while parsing" not in (why := error.errors()[0]["msg"]):
            raise _not_enforced(why, text, options) from None


def _not_enforced(why: str, text: str, options: GenerationOptions) -> RowError:
    key = "choices" if options.choices else "json_schema"
    message = f"the server did not enforce generation.{key}: {why}\nIts reply: {text}"
    return RowError("not_structured", message)


def _schema(options: GenerationOptions) -> dict[str, Any]:
    """The API has no list of choices, and wants an object at the top of a schema."""
    if not options.choices:
        return options.json_schema or {}
    properties = {"choice": {"type": "string", "enum": list(options.choices)}}
    return {"type": "object", "properties": properties, "required": ["choice"], "additionalProperties": False}


def _may_be_strict(schema: Any) -> bool:
    """Every object must require all of its fields, and allow no other."""
    if not isinstance(schema, dict) or _NOT_STRICT & schema.keys():
        return False
    fields = schema.get("properties", {})
    is_closed = schema.get("additionalProperties") is False and set(schema.get("required", ())) == fields.keys()
    if (fields or "object" in schema.get("type", "")) and not is_closed:
        return False
    named = [inner for key in ("properties", "$defs", "definitions") for inner in schema.get(key, {}).values()]
    return all(
        map(_may_be_strict, [*named, *schema.get("anyOf", ()), *([schema["items"]] if "items" in schema else [])])
    )
