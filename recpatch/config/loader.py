"""From a file or a mapping, with overrides, to a validated `Config`."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from recpatch.config.error_messages import first_error
from recpatch.config.example_configs import or_shipped
from recpatch.config.overrides import override, with_parents, without_nulls
from recpatch.config.schema.base import KeyPath
from recpatch.config.schema.models import OwnModelConfig
from recpatch.config.schema.root import Config
from recpatch.config.schema.source_locations import SourceLocations
from recpatch.config.user_code import check_importable
from recpatch.config.yaml_parser import Document, parse_document, read_document
from recpatch.errors import UserError
from recpatch.utils.filesystem import describe_missing, find_files, is_url

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]


def load_config(source: ConfigSource, overrides: Iterable[str] = ()) -> Config:
    """Raises a UserError that names the file, the line and the key. Paths come out absolute."""
    document, name = _read(source)
    config = _validated(document, [overrides] if isinstance(overrides, str) else overrides, name)
    _check_references(config, document)
    return _with_absolute_paths(config).written_at(
        SourceLocations(document.source, document.origins)
    )


def with_overrides(config: Config, overrides: Iterable[str], source: str) -> Config:
    """For a config that was valid once. Its files need not be there any more."""
    document = Document(config.model_dump(exclude_none=True), source, {})
    changed = _validated(document, overrides, "")
    return _with_absolute_paths(changed).written_at(SourceLocations(source, document.origins))


def _validated(document: Document, overrides: Iterable[str], name: str) -> Config:
    for assignment in overrides:
        override(document, assignment)
    values = {"output_dir": f"runs/{name}", **without_nulls(document.values)}
    try:
        return Config.model_validate(values)
    except ValidationError as failure:
        mistake = first_error(failure, values)
        raise document.error(mistake.path, mistake.problem) from None


def dump_config(config: Config) -> str:
    """YAML that loads as the same config."""
    values = config.model_dump(exclude_none=True)
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


class _Dumper(yaml.SafeDumper):
    """Quotes text such as "1e3", which the loader here would take for a number."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        style = "'" if data[:1].isdigit() or data[:1] in ("+", "-", ".") else None
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)


_Dumper.add_representer(str, _Dumper.represent_str)


def _read(source: ConfigSource) -> tuple[Document, str]:
    if isinstance(source, Mapping):
        try:
            text = yaml.dump(
                json.loads(json.dumps(source, default=_plain)), Dumper=_Dumper, sort_keys=False
            )
        except (TypeError, ValueError) as error:
            raise UserError(f"the config holds a value that YAML cannot: {error}") from None
        return with_parents(parse_document(text, "the config", numbered=False), Path()), "run"
    path = or_shipped(Path(source), Path(source))
    if not path.exists():
        raise UserError(f"the config {describe_missing(path)}")
    return with_parents(read_document(path), path.parent, (path.resolve(),)), path.stem


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):  # NumPy's and torch's numbers.
        return value.tolist()
    raise TypeError(f"{value!r:.80}")


def _check_references(config: Config, document: Document) -> None:
    root, files = os.path.expanduser(config.data.root), config.files()
    if not is_url(root) and not os.path.isdir(root):
        problem = (
            f"{root} is not a folder" if os.path.exists(root) else describe_missing(Path(root))
        )
        raise document.error(("data", "root"), problem)
    code: dict[KeyPath, str] = {
        ("tasks", name, "loss"): task.loss
        for name, task in config.labelled_tasks.items()
        if task.loss
    }
    if isinstance(config.model, OwnModelConfig):
        code["model", "type"] = config.model.type
    for path, reference in (files | code).items():
        try:
            find_files(root, reference) if path in files else check_importable(reference)
        except (UserError, OSError) as error:
            raise document.error(path, str(error)) from None


def _with_absolute_paths(config: Config) -> Config:
    """So that other ranks, and later commands, may run in another folder."""

    def absolute(path: str | None) -> str | None:
        return path if not path or is_url(path) else os.path.abspath(os.path.expanduser(path))

    paths = {"root": absolute(config.data.root), "cache": absolute(config.data.cache)}
    data = config.data.model_copy(update=paths)
    train = config.train.model_copy(update={"warm_start": absolute(config.train.warm_start)})
    changed = {"data": data, "train": train, "output_dir": absolute(config.output_dir)}
    return config.model_copy(update=changed)
