"""A JSON Schema of the config as people write it: with defaults left out, parents and nulls."""

from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel

from recpatch.config.schema.base import Section
from recpatch.config.schema.descriptions import MEANINGS
from recpatch.config.schema.root import Config


def json_schema() -> dict[str, Any]:
    schema = _as_written(Config.model_json_schema())
    schema["properties"] = {"extends": {"type": "string"}, **schema["properties"]}
    classes = {found.__name__: found for found in _below(Section)}
    for name, part in {"Config": schema, **schema["$defs"]}.items():
        part.pop("description", None)
        for key, entry in part["properties"].items():
            field = classes[name].model_fields.get(key)
            default = field.get_default(call_default_factory=True) if field else None
            entry.pop("default", None)
            if isinstance(default, int | float | str | list):
                entry["default"] = default
            if meaning := _meaning(classes[name], key):
                entry["description"] = meaning
    # A file that extends another may hold any part of a config.
    needed = {"required": ["data", "features", "tasks", "model"]}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "recpatch config",
        **schema,
        "if": {"required": ["extends"]},
        "else": needed,
    }


def _as_written(schema: Any) -> Any:
    if isinstance(schema, list):
        return list(map(_as_written, schema))
    if not isinstance(schema, dict):
        return schema
    found: dict[str, Any] = {}
    for key, value in schema.items():
        if key == "$defs":
            found[key] = {name: _as_written(part) for name, part in value.items()}
        elif key == "properties":
            found[key] = {name: _or_null(_as_written(part)) for name, part in value.items()}
        elif key == "additionalProperties" and isinstance(value, dict):
            found[key] = _or_null(_as_written(value))
        elif key not in ("title", "required", "discriminator"):
            found[_KEYWORDS.get(key) or key] = _as_written(value)
    return found


_KEYWORDS = {
    "oneOf": "anyOf",
    "ge": "minimum",
    "gt": "exclusiveMinimum",
    "le": "maximum",
    "lt": "exclusiveMaximum",
}


def _or_null(schema: dict[str, Any]) -> dict[str, Any]:
    """`null` takes a key away."""
    schema.pop("default", None)
    outer = {key: value for key, value in schema.items() if key != "anyOf"}
    choices = [{**choice, **outer} for choice in schema.get("anyOf", [{}])]
    return {"anyOf": [*(c for c in choices if c.get("type") != "null"), {"type": "null"}]}


def _meaning(section: type[BaseModel], key: str) -> str | None:
    known = (MEANINGS.get(parent.__name__, {}).get(key) for parent in section.__mro__)
    return next(filter(None, known), None)


def _below(parent: type[BaseModel]) -> Iterator[type[BaseModel]]:
    for child in parent.__subclasses__():
        yield child
        yield from _below(child)
