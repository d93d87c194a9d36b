"""Lay a config over the one it extends, and KEY=VALUE overrides over both."""

import re
from pathlib import Path
from typing import Any

from recpatch.config.example_configs import or_shipped
from recpatch.config.schema.base import KeyPath, expand_range
from recpatch.config.yaml_parser import Document, parse_document, read_document
from recpatch.errors import UserError
from recpatch.utils.filesystem import describe_missing

_MAX_ANCESTORS = 32


def with_parents(document: Document, folder: Path, children: tuple[Path, ...] = ()) -> Document:
    """`extends` is relative to `folder`."""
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
    if path.resolve() in children or len(children) >= _MAX_ANCESTORS:
        raise document.error(("extends",), f"{path} extends itself, or too many others")
    parent = with_parents(read_document(path), path.parent, (*children, path.resolve()))
    origins = {**parent.origins, **document.origins}
    return Document(_merged(parent.values, document.values), document.source, origins)


def _merged(parent: Any, child: Any) -> Any:
    if not (isinstance(parent, dict) and isinstance(child, dict)):
        return child
    return {**parent, **{key: _merged(parent.get(key), value) for key, value in child.items()}}


def override(document: Document, assignment: str) -> None:
    """Set one key, such as `train.epochs=3` or `data.join.0.key=id`. The value is YAML."""
    source = f"the override {assignment!r}"
    dotted, equals, text = assignment.partition("=")
    if not dotted or not equals:
        raise UserError(f"{source} must look like KEY=VALUE, as in train.epochs=3")
    try:
        names = expand_range(dotted, (dotted.partition(".")[0],))
    except ValueError as error:
        raise UserError(f"{source}: {error}") from None
    for name in names:
        parent, path, key = _descend(document, name, source)
        target = (*path, key)
        parent[key] = _value(text, source, target)
        kept = {at: where for at, where in document.origins.items() if at[: len(target)] != target}
        document.origins = {**kept, target: source}


def _value(text: str, source: str, at: KeyPath) -> Any:
    # The shell has eaten the quotes of `separator="|"`, and YAML would read that as nothing.
    is_plain = re.match(r"[-+.]?\w|[\[{\"']|~$|$", text) and ": " not in text.split("{")[0]
    return parse_document(text, source, numbered=False, at=at).values if is_plain else text


def _descend(document: Document, dotted: str, source: str) -> tuple[Any, KeyPath, str | int]:
    node: Any = document.values
    path: KeyPath = ()
    while True:
        key, dotted = _first_key(node, dotted, source)
        if not dotted:
            return node, path, key
        path = (*path, key)
        if isinstance(node, dict) and node.get(key) is None:
            node[key] = {}
            document.origins[path] = source
        node = node[key]


def _first_key(node: Any, dotted: str, source: str) -> tuple[str | int, str]:
    first, _, rest = dotted.partition(".")
    if isinstance(node, list) and first.isdecimal() and int(first) < len(node):
        return int(first), rest
    if not isinstance(node, dict):
        raise UserError(f"{source}: there is no {first!r} inside {node!r:.80}")
    # A feature's name may have dots of its own.
    known = [key for key in node if f"{dotted}.".startswith(f"{key}.")]
    key = max(known, key=len, default=first)
    return key, dotted[len(key) + 1 :]


def without_nulls(values: Any) -> Any:
    """`key: null` takes a key away, which brings its default back."""
    if isinstance(values, dict):
        return {key: without_nulls(value) for key, value in values.items() if value is not None}
    return values
