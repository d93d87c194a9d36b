"""YAML to plain values, remembering the line that each key came from."""

import codecs
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from recpatch.config.schema.base import KeyPath, expand_range
from recpatch.config.schema.source_locations import SourceLocations
from recpatch.errors import UserError

MAX_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES = 200_000  # After aliases and ranges are expanded.

_TAG = "tag:yaml.org,2002:"
# YAML 1.2's spellings. PyYAML follows 1.1, where 1e-3 is text, `no` is false and 010 is 8.
_PLAIN_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]{0,30})",
    "float": r"[-+]?((0|[1-9][0-9_]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?",
    "merge": r"<<",
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = {  # noqa: RUF012
        None: [(_TAG + name, re.compile(rf"({form})\Z")) for name, form in _PLAIN_SCALARS.items()]
    }


@dataclass
class Document:
    """A tree of values, and where each key was written."""

    values: Any
    source: str
    origins: dict[KeyPath, str] = field(default_factory=dict)

    def error(self, path: KeyPath, problem: str) -> UserError:
        return SourceLocations(self.source, self.origins).error(path, problem)


def read_document(path: Path) -> Document:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"{path}: cannot read the config: {error.strerror}") from None
    if len(raw) > MAX_BYTES:
        raise UserError(f"{path}: a config may hold up to {MAX_BYTES:,} bytes")
    return parse_document(_decode(raw), str(path))


def parse_document(text: str, source: str, *, numbered: bool = True, at: KeyPath = ()) -> Document:
    """`at` is where in a config the text belongs."""
    builder = _Builder(source, numbered)
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        values = None if root is None else builder.build(loader, root, at)
    except yaml.MarkedYAMLError as error:
        problem = ", ".join(filter(None, [error.context, error.problem]))
        if "'\\t'" in problem:
            problem += "; indent with spaces, not tabs"
        elif "escape" in problem:
            problem += "; put text with backslashes in single quotes"
        where = builder.place(error.problem_mark or error.context_mark)
        raise UserError(f"{where}: not valid YAML: {problem}") from None
    except yaml.YAMLError as error:
        raise UserError(f"{source}: not valid YAML: {str(error).splitlines()[0]}") from None
    except RecursionError:
        raise UserError(f"{source}: nested more than {MAX_DEPTH} levels deep") from None
    return Document(values, source, builder.origins)


def _decode(raw: bytes) -> str:
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return raw.decode("utf-16", "replace")
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError:
        return raw.decode("cp1252", "replace")


class _Builder:
    def __init__(self, source: str, numbered: bool) -> None:
        self.source, self.numbered = source, numbered
        self.origins: dict[KeyPath, str] = {}
        self.count = 0

    def place(self, mark: Any) -> str:
        return f"{self.source}, line {mark.line + 1}" if self.numbered and mark else self.source

    def refuse(self, node: yaml.Node, problem: str) -> UserError:
        return UserError(f"{self.place(node.start_mark)}: {problem}")

    def build(self, loader: _Loader, node: yaml.Node, path: KeyPath) -> Any:
        self.count += 1
        if self.count > MAX_VALUES:
            raise self.refuse(node, f"aliases and ranges expand to over {MAX_VALUES:,} values")
        if len(path) > MAX_DEPTH:
            raise self.refuse(node, f"nested more than {MAX_DEPTH} levels deep")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(loader, node, path)
        if isinstance(node, yaml.SequenceNode):
            for index, item in enumerate(node.value):
                self.origins[(*path, index)] = self.place(item.start_mark)
            return [self.build(loader, item, (*path, i)) for i, item in enumerate(node.value)]
        if node.tag.removeprefix(_TAG) not in ("str", "null", "bool", "int", "float"):
            raise self.refuse(node, f"the tag {node.tag} is not supported")
        try:
            return loader.construct_object(node)
        except (KeyError, ValueError):
            raise self.refuse(node, f"{node.value!r} does not fit its tag") from None

    def _mapping(self, loader: _Loader, node: yaml.MappingNode, path: KeyPath) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, value in node.value:
            if key.tag == _TAG + "merge":
                parents = value.value if isinstance(value, yaml.SequenceNode) else [value]
                for parent in reversed(parents):
                    if not isinstance(parent, yaml.MappingNode):
                        raise self.refuse(key, "<< takes a mapping or a list of mappings")
                    values.update(self.build(loader, parent, path))
        seen: dict[str, yaml.Node] = {}
        for key, value in node.value:
            if key.tag == _TAG + "merge":
                continue
            for name in self._names(key, path):
                if name in seen:
                    first = seen[name].start_mark.line + 1
                    raise self.refuse(key, f"the key {name!r} is already on line {first}")
                seen[name] = key
                self.origins[(*path, name)] = self.place(key.start_mark)
                values[name] = self.build(loader, value, (*path, name))
        return values

    def _names(self, key: yaml.Node, path: KeyPath) -> list[str]:
        """Keys are always text, even `2024` or `true`."""
        if not isinstance(key, yaml.ScalarNode):
            raise self.refuse(key, "a key must be plain text")
        try:
            return expand_range(key.value, path)
        except ValueError as error:
            raise self.refuse(key, str(error)) from None
