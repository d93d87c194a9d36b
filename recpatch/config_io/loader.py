"""Load a validated `Config` from a file or a mapping, with overrides, and write it out again."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from recpatch.config.checks import check_across_sections
from recpatch.config.findings import Findings
from recpatch.config.layout import Layout
from recpatch.config.root import Config
from recpatch.config.schema.base import (
    WITH_SECRETS,
    WITHOUT_PATHS,
    ConfigKeyError,
    KeyPath,
    SourceLocations,
)
from recpatch.config.user_code import check_importable, screening, trusting
from recpatch.config_io.documents import (
    Document,
    as_document,
    or_shipped,
    override,
    read_document,
    with_parents,
    without_nulls,
)
from recpatch.config_io.registry import make_config
from recpatch.errors import UserError, brief, suggest
from recpatch.files.find import describe_missing, find_files, local_path, would_read
from recpatch.migration.documents import upgrade_config
from recpatch.urls import is_url

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]


def load_config(source: ConfigSource, overrides: Iterable[str] = ()) -> Config:
    """Read and check a config. Its paths come out absolute.

    Raises:
        UserError: It names the file, the line and the key.
    """
    config = parse_config(source, overrides)
    _check_references(Layout(config))
    return _with_absolute_paths(config)


def parse_config(source: ConfigSource, overrides: Iterable[str]) -> Config:
    """Read and check a config, without looking for the files that it names."""
    document, name = _read(source)
    return _override_and_check(document, as_list(overrides), default_output_dir=f"runs/{name}")


def as_list(texts: Iterable[str]) -> list[str]:
    """A caller may give one text where a list of them is expected."""
    return [texts] if isinstance(texts, str) else list(texts)


def with_overrides(config: Config, overrides: Iterable[str], source: str) -> Config:
    """Apply overrides to a loaded config. Its data files need not exist any more."""
    document = Document(_whole_values(config), source, {})
    return _with_absolute_paths(_override_and_check(document, overrides, config.output_dir))


def config_from_values(values: dict[str, Any], locations: SourceLocations) -> Config:
    """Validate a run's or a bundle's config, which may name only code that is trusted."""
    with screening(locations.source):
        return _validate(values, locations)


def code_named_by(config: Config) -> list[str]:
    with trusting(True), screening(config.locations.source) as references:
        _validate(_whole_values(config), config.locations)
    return references


def _whole_values(config: Config) -> dict[str, Any]:
    return config.model_dump(exclude_none=True, context=WITH_SECRETS)


def _validate(values: dict[str, Any], locations: SourceLocations) -> Config:
    """Validate each section, which imports the user's own types. Raises UserError."""
    try:
        config = make_config(values)
    except ValidationError as failure:
        error = first_error(failure, values)
        raise locations.error(error.path, error.problem) from None
    config.set_locations(locations)
    return config


def layout_to_json(layout: Layout) -> str:
    """Serialize a layout for other ranks, with the location of each key."""
    locations, found = layout.config.locations, layout.findings and asdict(layout.findings)
    values = _whole_values(layout.config)
    return json.dumps([values, found, locations.source, list(locations.by_key.items())])


def layout_from_json(text: str) -> Layout:
    values, found, source, locations = json.loads(text)
    by_key = {tuple(path): location for path, location in locations}
    return Layout(_validate(values, SourceLocations(source, by_key)), found and Findings(**found))


def dump_config(config: Config, with_paths: bool = True) -> str:
    """Return YAML that loads as the same config, but for the secrets in its URLs."""
    values = config.model_dump(exclude_none=True, context=None if with_paths else WITHOUT_PATHS)
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


class _Dumper(yaml.SafeDumper):
    """Quotes text such as "1e3", which our parser would take for a number."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        style = "'" if data[:1].isdigit() or data[:1] in ("+", "-", ".") else None
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)


_Dumper.add_representer(str, _Dumper.represent_str)


def _read(source: ConfigSource) -> tuple[Document, str]:
    """Return the config merged with its parents, and its name."""
    if isinstance(source, Mapping):
        try:
            values = json.loads(json.dumps(source, default=_to_json_value))
        except (TypeError, ValueError) as error:
            raise UserError(f"the config holds a value that YAML cannot: {error}") from None
        return with_parents(as_document(values, "the config"), Path()), "run"
    if not isinstance(source, str | os.PathLike):
        raise UserError(f"the config must be a path or a dict, not {type(source).__name__}")
    path = or_shipped(local_path(source), Path(source))
    if not path.exists():
        raise UserError(f"the config {describe_missing(path)}")
    return with_parents(read_document(path), path.parent, (path.resolve(),)), path.stem


def _to_json_value(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):  # NumPy's and torch's numbers.
        return value.tolist()
    raise TypeError(f"{brief(value)}")


def _override_and_check(
    document: Document, overrides: Iterable[str], default_output_dir: str
) -> Config:
    for assignment in overrides:
        override(document, assignment)
    values = {"output_dir": default_output_dir, **upgrade_config(without_nulls(document.values))}
    config = _validate(values, SourceLocations(document.source, document.origins))
    check_across_sections(Layout(config))
    return config


def _check_references(layout: Layout) -> None:
    """Check that the files and losses that the config names exist, and hold no cache."""
    root = os.path.expanduser(layout.data.root)
    if not is_url(root) and not os.path.isdir(root):
        if os.path.exists(root):
            raise layout.error(("data", "root"), f"{root} is not a folder")
        raise layout.error(("data", "root"), describe_missing(Path(root)))
    # The cache gets JSON files, which the next listing would take for data.
    cache_file = layout.cache_dir.expanduser() / "uses/run.json"
    for key, pattern in layout.files().items():
        if would_read(root, pattern, cache_file):
            raise layout.error(key, f"this would read the cache; set another {layout.cache_key}")
        try:
            find_files(root, pattern)
        except (UserError, OSError) as error:
            raise layout.error(key, str(error)) from None
    for name, task in layout.pointwise_tasks.items():
        try:
            if task.loss:
                check_importable(task.loss)
        except UserError as error:
            raise layout.error(("tasks", name, "loss"), str(error)) from None


def _with_absolute_paths(config: Config) -> Config:
    """Other ranks, and later commands, may run in another folder."""

    def absolute(path: str | None) -> str | None:
        return path if not path or is_url(path) else os.path.abspath(os.path.expanduser(path))

    data_paths = {"root": absolute(config.data.root), "cache": absolute(config.data.cache)}
    train_paths = {"warm_start": absolute(config.train.warm_start)}
    return config.model_copy(
        update={
            "output_dir": absolute(config.output_dir),
            "data": config.data.model_copy(update=data_paths),
            "train": config.train.model_copy(update=train_paths),
        }
    )


_EXPECTED_BY_ERROR_TYPE = {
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
    """Pick the most telling error of a failure to validate `values`."""
    # A misspelt key also shows as a missing one, and the misspelling says more.
    error = min(failure.errors(), key=lambda error: error["type"] == "missing")
    path = _key_path(error["loc"], values, is_missing=error["type"] == "missing")
    cause = error.get("ctx", {}).get("error")
    if isinstance(cause, ConfigKeyError):
        return ConfigKeyError((*path, *cause.path), cause.problem)
    return ConfigKeyError(path, _describe(error) if cause is None else str(cause))


def _describe(error: Any) -> str:
    kind, value = error["type"], error["input"]
    if kind == "missing":
        return "this key is required"
    if kind == "literal_error":
        choices = re.findall(r"'([^']*)'", error["ctx"]["expected"])
        return f"cannot be {brief(value)}; {suggest(str(value), choices)}"
    if kind in _EXPECTED_BY_ERROR_TYPE:
        problem = f"must be {_EXPECTED_BY_ERROR_TYPE[kind]}, not {brief(value)}"
        if kind == "string_type" and isinstance(value, int | float):
            problem += "; put it in quotes"
        return problem
    requirement = re.sub(r"^\w+ should| after validation, not \d+", "", error["msg"]).strip()
    return f"must {requirement}, not {brief(value)}"


def _key_path(location: KeyPath, values: Any, *, is_missing: bool) -> KeyPath:
    """Drop the names of union members that pydantic puts among the keys, as in `positive.str`."""
    path: list[str | int] = []
    for index, key in enumerate(location):
        is_index = isinstance(values, list) and isinstance(key, int)
        if is_index or (isinstance(values, dict) and key in values):
            values = values[key]
            path.append(key)
        elif is_missing and index == len(location) - 1:
            path.append(key)
    return tuple(path)
