"""A config as plain values with the line of each key: its YAML, its parents and its overrides."""

import math
import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, CommentedMap, CommentedSeq
from ruamel.yaml.constructor import DuplicateKeyError, RoundTripConstructor, SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import ScalarNode
from ruamel.yaml.resolver import VersionedResolver

from recpatch.config.schema.base import KeyPath, SourceLocations, expand_range
from recpatch.errors import UserError, brief
from recpatch.files.encoding import detect_encoding
from recpatch.files.find import describe_missing

MAX_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES = 200_000  # After aliases and ranges are expanded.

_TAG_PREFIX = "tag:yaml.org,2002:"
# Ids such as 007 and dates stay text, where YAML has more spellings of numbers and times.
_PLAIN_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]{0,30})",
    "float": r"[-+]?((0|[1-9][0-9_]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?",
    "merge": r"<<",
}


class _Resolver(VersionedResolver):
    @property
    def versioned_resolver(self) -> Any:
        # Those under None are tried on every scalar, whatever its first character.
        scalars = _PLAIN_SCALARS.items()
        return {None: [(_TAG_PREFIX + tag, re.compile(rf"({form})\Z")) for tag, form in scalars]}


class _Constructor(RoundTripConstructor):
    """Builds mappings and lists that know their lines, and plain scalars."""

    def construct_plain(self, node: Any) -> Any:
        tag = str(node.tag)
        if tag.removeprefix(_TAG_PREFIX) not in ("str", "null", "bool", "int", "float"):
            raise _Refusal(node.start_mark.line, f"the tag {tag} is not supported")
        try:
            return SafeConstructor.yaml_constructors[tag](self, node)
        except (LookupError, ValueError):
            raise _Refusal(node.start_mark.line, f"{node.value!r} does not fit its tag") from None

    yaml_constructors = {  # noqa: RUF012
        _TAG_PREFIX + "map": RoundTripConstructor.construct_yaml_map,
        _TAG_PREFIX + "seq": RoundTripConstructor.construct_yaml_seq,
        None: construct_plain,
    }

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        if node in self.recursive_objects:  # The base class would put a null there.
            raise RecursionError
        return super().construct_object(node, deep)

    def flatten_mapping(self, node: Any) -> Any:
        """Keys are always text, even `2024` or `true`."""
        for key, _ in node.value:
            if not isinstance(key, ScalarNode):
                raise _Refusal(key.start_mark.line, "a key must be plain text")
            if key.tag != _TAG_PREFIX + "merge":
                key.tag = _TAG_PREFIX + "str"
        return super().flatten_mapping(node)

    def check_mapping_key(
        self, node: Any, key_node: Any, mapping: Any, key: Any, value: Any
    ) -> bool:
        try:
            return super().check_mapping_key(node, key_node, mapping, key, value)
        except DuplicateKeyError:  # Its message quotes the values, which may hold a password.
            raise _repeated(key, key_node.start_mark.line, mapping.lc.key(key)[0]) from None


@dataclass
class _Refusal(Exception):
    # Counted from 0.
    line: int
    problem: str


def _repeated(key: str, line: int, first_line: int) -> _Refusal:
    where = "there" if first_line == line else f"on line {first_line + 1}"
    return _Refusal(line, f"the key {key!r} is already {where}")


@dataclass
class Document:
    """A tree of values, and where each key was written."""

    values: Any
    # What messages call the document, such as its path.
    source: str
    # For each key, a place such as "my.yaml, line 3".
    origins: dict[KeyPath, str] = field(default_factory=dict)

    def error(self, path: KeyPath, problem: str) -> UserError:
        """Build an error that names the key at `path`, and where it was written."""
        return SourceLocations(self.source, self.origins).error(path, problem)


def read_document(path: Path) -> Document:
    """Read and parse a YAML file. Raise UserError if either fails."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"{path}: cannot read the config: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise UserError(f"{path}: a config may hold up to {MAX_BYTES:,} bytes")
    encoding = detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: not {encoding}; save the config as UTF-8") from None
    return parse_document(text, str(path))


def parse_document(text: str, source: str, *, at: KeyPath = ()) -> Document:
    """Parse YAML text.

    Args:
        text: The YAML.
        source: What messages call the text.
        at: The key of a config whose value the text is. By default it is a whole config, and
            messages also name the line.

    Raises:
        UserError: The text is not valid YAML, repeats a key, or exceeds a limit.
    """

    def place(line: int) -> str:
        return source if at else f"{source}, line {line + 1}"

    yaml, expansion = YAML(typ="safe", pure=True), _Expansion()
    yaml.Resolver, yaml.Constructor = _Resolver, _Constructor
    try:
        with warnings.catch_warnings(action="ignore"):  # Of an anchor that is used twice.
            values = expansion.of(yaml.load(text), at, 0)
    except _Refusal as error:
        raise UserError(f"{place(error.line)}: {error.problem}") from None
    except MarkedYAMLError as error:
        line = (error.problem_mark or error.context_mark).line
        problem = _describe_syntax_error(error)
        if (at_space := text.find(":\N{NO-BREAK SPACE}")) >= 0:
            line, problem = text.count("\n", 0, at_space), "a no-break space follows the colon"
        raise UserError(f"{place(line)}: not valid YAML: {problem}") from None
    # The others come of a directive's unknown version, and of an escape that is no character.
    except (YAMLError, AssertionError, OverflowError, ValueError) as error:
        raise UserError(f"{source}: not valid YAML: {str(error).splitlines()[0]}") from None
    except RecursionError:
        raise UserError(f"{source}: nested more than {MAX_DEPTH} levels deep") from None
    return Document(values, source, {path: place(line) for path, line in expansion.lines.items()})


def as_document(values: dict[str, Any], source: str) -> Document:
    """Treat plain values as those of a file: with its ranges and its limits."""
    expansion = _Expansion()
    try:
        return Document(expansion.of(values, (), 0), source, dict.fromkeys(expansion.lines, source))
    except _Refusal as error:
        raise UserError(f"{source}: {error.problem}") from None


def _describe_syntax_error(error: MarkedYAMLError) -> str:
    problem = ", ".join(filter(None, [error.context, error.problem]))
    if "'\\t'" in problem:
        return f"{problem}; indent with spaces, not tabs"
    if "escape" in problem:
        return f"{problem}; put text with backslashes in single quotes"
    return problem


class _Expansion:
    """Copies what aliases share, expands keys such as `I{1..13}`, and notes each key's line."""

    def __init__(self) -> None:
        self.lines: dict[KeyPath, int] = {}
        self._value_count = 0

    def of(self, value: Any, path: KeyPath, line: int) -> Any:
        self._value_count += 1
        if self._value_count > MAX_VALUES:
            raise _Refusal(line, f"aliases and ranges expand to over {MAX_VALUES:,} values")
        if len(path) > MAX_DEPTH:
            raise _Refusal(line, f"nested more than {MAX_DEPTH} levels deep")
        if isinstance(value, float) and not math.isfinite(value):  # JSON could not store it.
            raise _Refusal(line, f"{'.'.join(map(str, path))} must be a finite number, not {value}")
        if isinstance(value, list):
            return [self._at(item, (*path, n), _line(value, n)) for n, item in enumerate(value)]
        return self._of_mapping(value, path, line) if isinstance(value, dict) else value

    def _at(self, value: Any, path: KeyPath, line: int) -> Any:
        self.lines[path] = line
        return self.of(value, path, line)

    def _of_mapping(self, mapping: dict[str, Any], path: KeyPath, line: int) -> dict[str, Any]:
        values, own_lines = dict[str, Any](), dict[str, int]()
        items: Iterable[tuple[str, Any]] = mapping.items()
        if isinstance(mapping, CommentedMap):
            items = mapping.non_merged_items()
            # What `<<` brings in comes first, since the features' order is that of their keys.
            for parent in reversed(list(mapping.merge)):
                values |= self.of(parent, path, line)
        for key, value in items:
            line = _line(mapping, key)
            try:
                names = expand_range(key, path)
            except ValueError as error:
                raise _Refusal(line, str(error)) from None
            for name in names:
                if name in own_lines:
                    raise _repeated(name, line, own_lines[name])
                own_lines[name] = line
                values[name] = self._at(value, (*path, name), line)
        return values


def _line(container: Any, key: str | int) -> int:
    return container.lc.key(key)[0] if isinstance(container, CommentedMap | CommentedSeq) else 0


_MAX_ANCESTORS = 32
# The start of a word, a number, a list, a mapping or a quoted string; or a null.
_YAML_VALUE_START = re.compile(r"[-+.]?\w|[\[{\"']|~$|$")


def with_parents(document: Document, folder: Path, visited: tuple[Path, ...] = ()) -> Document:
    """Merge `document` over the config that its `extends` key names, and that over its own parent.

    `extends` is relative to `folder`. `visited` holds the files on the way here, to detect a cycle.
    """
    if not isinstance(document.values, dict):
        raise document.error((), "a config must hold the keys data, features, tasks and model")
    name = document.values.pop("extends", None)
    if name is None:
        return document
    if not isinstance(name, str):
        raise document.error(("extends",), f"must name one file, not {name!r}")
    path = or_shipped(folder / Path(name).expanduser(), Path(name))
    if not path.is_file():
        raise document.error(("extends",), describe_missing(path))
    if path.resolve() in visited or len(visited) >= _MAX_ANCESTORS:
        raise document.error(("extends",), f"{path} extends itself, or too many others")
    parent = with_parents(read_document(path), path.parent, (*visited, path.resolve()))
    values = _deep_merge(parent.values, document.values)
    return Document(values, document.source, parent.origins | document.origins)


def override(document: Document, assignment: str) -> None:
    """Set one key in place, as in `train.epochs=3` or `data.join.0.key=id`. The value is YAML."""
    source = f"the override {assignment!r}"
    key_pattern, equals_sign, text = assignment.partition("=")
    if not key_pattern or not equals_sign:
        raise UserError(f"{source} must look like KEY=VALUE, as in train.epochs=3")
    section = key_pattern.partition(".")[0]
    try:
        dotted_keys = expand_range(key_pattern, (section,))
    except ValueError as error:
        raise UserError(f"{source}: {error}") from None
    for dotted_key in dotted_keys:
        container, path = _find_container(document, dotted_key, source)
        value = _parse_value(text, source, path)
        container[path[-1]] = value.values
        # The keys inside the replaced value are gone, and so are their origins.
        document.origins = {
            key: origin for key, origin in document.origins.items() if key[: len(path)] != path
        }
        document.origins |= {path: source, **value.origins}


def without_nulls(values: Any) -> Any:
    """Remove the keys that are set to null, which brings their defaults back."""
    if isinstance(values, dict):
        return {key: without_nulls(value) for key, value in values.items() if value is not None}
    return values


def _deep_merge(parent: Any, child: Any) -> Any:
    """Merge mappings key by key. Any other value of the child replaces the parent's."""
    if not (isinstance(parent, dict) and isinstance(child, dict)):
        return child
    return parent | {key: _deep_merge(parent.get(key), value) for key, value in child.items()}


def _parse_value(text: str, source: str, path: KeyPath) -> Document:
    # The shell removes the quotes of `separator="|"` or `name="a: b"`. YAML would read what is
    # left as its own syntax, so such text is taken literally.
    has_colon_outside_braces = ": " in text.split("{")[0]
    if has_colon_outside_braces or not _YAML_VALUE_START.match(text):
        return Document(text, source)
    return parse_document(text, source, at=path)


def _find_container(document: Document, dotted_key: str, source: str) -> tuple[Any, KeyPath]:
    """Return the dict or list that holds a key, and the key's path. Create sections on the way."""
    container: Any = document.values
    path: KeyPath = ()
    remainder = dotted_key
    while True:
        key, remainder = _split_first_key(container, remainder, source)
        path = (*path, key)
        if not remainder:
            return container, path
        if isinstance(container, dict) and container.get(key) is None:
            container[key] = {}
            document.origins[path] = source
        container = container[key]


def _split_first_key(container: Any, dotted_key: str, source: str) -> tuple[str | int, str]:
    """Return the key or index in `container` that `dotted_key` starts with, and the remainder."""
    first, _, remainder = dotted_key.partition(".")
    if isinstance(container, list) and first.isdecimal() and int(first) < len(container):
        return int(first), remainder
    if not isinstance(container, dict):
        raise UserError(f"{source}: there is no {first!r} inside {brief(container)}")
    # A feature's name may have dots of its own, so the longest existing key wins.
    existing_keys = [key for key in container if f"{dotted_key}.".startswith(f"{key}.")]
    key = max(existing_keys, key=len, default=first)
    return key, dotted_key[len(key) + 1 :]


_PACKAGE = Path(__file__).parents[1]


def or_shipped(path: Path, as_written: Path) -> Path:
    """Return `path`, or the shipped example if there is no such file.

    `as_written` is the path as the user gave it. Only `configs/NAME.yaml` can name an example.
    """
    if path.exists() or as_written.parent != Path("configs"):
        return path
    for root in (_PACKAGE, _PACKAGE.parent):
        if (root / as_written).is_file():
            return root / as_written
    return path
