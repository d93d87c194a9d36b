"""Find the files that a config names."""

import glob
import re
from pathlib import Path

from recpatch.errors import UserError, suggest


def find_files(root: str, pattern: str) -> list[Path]:
    """A file, the files below a folder, or those that match a glob, in one fixed order."""
    path = Path(root) / Path(pattern).expanduser()
    matches = [path]
    if not path.exists():
        expanded = str(Path(pattern).expanduser())
        matches = [Path(root, name) for name in glob.glob(expanded, root_dir=root, recursive=True)]
        if not matches:
            is_glob = any(sign in pattern for sign in "*?[")
            raise UserError(f"no file matches {path}" if is_glob else describe_missing(path))
        matches = [match for match in matches if not _is_bookkeeping(match.name)]
    files = {file for match in matches for file in _files_below(match)}
    if not files:
        raise UserError(f"{path} holds no data files")
    return sorted(files, key=_natural_order)


def describe_missing(path: Path) -> str:
    """Names the first part of `path` that is not there, and its nearest neighbour."""
    missing = path
    while not missing.parent.exists():
        missing = missing.parent
    neighbours = sorted(p.name for p in missing.parent.glob("*") if not _is_bookkeeping(p.name))
    if not neighbours:
        return f"{path} does not exist"
    return f"{path} does not exist; in {missing.parent}, {suggest(missing.name, neighbours)}"


def _files_below(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    children = (child for child in path.iterdir() if not _is_bookkeeping(child.name))
    return [file for child in children for file in _files_below(child)]


def _is_bookkeeping(name: str) -> bool:
    """Such as Spark's _SUCCESS and .crc files."""
    return name.startswith(("_", "."))


def _natural_order(path: Path) -> tuple[list[str | int], str]:
    """day_2 comes before day_10."""
    parts = re.split(r"([0-9]+)", str(path))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], str(path)
