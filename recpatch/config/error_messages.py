"""Say a validation failure in the config's own terms."""

import re
from typing import Any

from pydantic import ValidationError

from recpatch.config.schema.base import ConfigKeyError, KeyPath
from recpatch.errors import suggest

_EXPECTED = {
    "bool_type": "true or false",
    "dict_type": "a mapping",
    "float_type": "a number",
    "int_type": "a whole number",
    "list_type": "a list",
    "model_attributes_type": "a mapping",
    "model_type": "a mapping",
    "string_type": "text",
}


def first_error(failure: ValidationError, values: dict[str, Any]) -> ConfigKeyError:
    # A misspelt key also shows as a missing one, and the misspelling says more.
    error = min(failure.errors(), key=lambda error: error["type"] == "missing")
    kind, given, context = error["type"], error["input"], error.get("ctx", {})
    path = _without_union_tags(error["loc"], values, keep_last=kind == "missing")
    cause = context.get("error")
    if isinstance(cause, ConfigKeyError):
        return ConfigKeyError((*path, *cause.path), cause.problem)
    if cause is not None:
        return ConfigKeyError(path, str(cause))
    if kind.startswith("union_tag"):
        return _bad_type(path, given, context)
    if kind == "missing":
        return ConfigKeyError(path, "this key is required")
    if kind == "literal_error":
        return ConfigKeyError(path, _not_among(given, context["expected"]))
    if kind in _EXPECTED:
        hint = (
            "; put it in quotes" if kind == "string_type" and isinstance(given, int | float) else ""
        )
        return ConfigKeyError(path, f"must be {_EXPECTED[kind]}, not {given!r:.80}{hint}")
    problem = re.sub(r"^\w+ should| after validation, not \d+", "", error["msg"]).strip()
    return ConfigKeyError(path, f"must {problem}, not {given!r:.80}")


def _bad_type(path: KeyPath, given: Any, context: dict[str, Any]) -> ConfigKeyError:
    if not isinstance(given, dict):
        return ConfigKeyError(path, f"must be a mapping such as {{type: {given!s:.80}}}")
    if "type" in given:
        return ConfigKeyError((*path, "type"), _not_among(given["type"], context["expected_tags"]))
    for key in given:
        if (hint := suggest(key, ["type"])).startswith("did you mean"):
            return ConfigKeyError((*path, key), f"unknown key; {hint}")
    return ConfigKeyError((*path, "type"), "this key is required")


def _not_among(given: Any, quoted_choices: str) -> str:
    choices = re.findall(r"'([^']*)'", quoted_choices)
    return f"cannot be {given!r:.80}; {suggest(str(given), choices)}"


def _without_union_tags(location: KeyPath, values: Any, *, keep_last: bool) -> KeyPath:
    """Pydantic puts the member of a union among the keys: `model.deepfm.hidden`."""
    path: list[str | int] = []
    for index, key in enumerate(location):
        if isinstance(values, list) or (isinstance(values, dict) and key in values):
            values = values[key]  # type: ignore[index]
            path.append(key)
        elif keep_last and index == len(location) - 1:
            path.append(key)
    return tuple(path)
