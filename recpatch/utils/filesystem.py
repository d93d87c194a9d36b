"""Find the files that a config names, on this machine or behind a URL."""

import glob
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from recpatch.errors import UserError, suggest


@dataclass(frozen=True)
class FileInfo:
    # A path or a URL.
    name: str
    size: int
    # Changes when the contents do.
    stamp: str

    def open(self) -> IO[bytes]:
        try:
            if not is_url(self.name):
                return open(self.name, "rb")
            system, path = _file_system(self.name)
            return system.open(path, "rb")
        except OSError as error:
            raise UserError(f"{self.name}: {error.strerror or error}") from None


def is_url(path: str) -> bool:
    return bool(re.match(r"[a-zA-Z][\w+.-]+://", path))


def joined(root: str, pattern: str) -> str:
    pattern = os.path.expanduser(pattern)
    if is_url(pattern) or os.path.isabs(pattern):
        return pattern
    return f"{root.rstrip('/')}/{pattern}" if is_url(root) else str(Path(root, pattern))


def find_files(root: str, pattern: str) -> list[FileInfo]:
    """A file, the files below a folder, or those that match a glob, in one fixed order."""
    path = joined(root, pattern)
    files = _find_remote(path) if is_url(path) else _find_local(root, pattern, Path(path))
    if not files:
        raise UserError(f"{path} holds no data files")
    return sorted(set(files), key=_natural_order)


def describe_missing(path: Path) -> str:
    """Names the first part of `path` that is not there, and its nearest neighbour."""
    missing = path
    while not missing.parent.exists():
        missing = missing.parent
    neighbours = sorted(p.name for p in missing.parent.glob("*") if not _is_bookkeeping(p.name))
    if not neighbours:
        return f"{path} does not exist"
    return f"{path} does not exist; in {missing.parent}, {suggest(missing.name, neighbours)}"


def _find_local(root: str, pattern: str, path: Path) -> list[FileInfo]:
    matches = [path]
    if not path.exists():
        names = glob.glob(os.path.expanduser(pattern), root_dir=root, recursive=True)
        if not names:
            raise UserError(
                f"no file matches {path}" if glob.has_magic(pattern) else describe_missing(path)
            )
        below = len(_fixed_part(pattern).split("/")) - 1
        matches = [
            Path(root, n) for n in names if not any(map(_is_bookkeeping, n.split("/")[below:]))
        ]
    found = [(file, file.stat()) for match in matches for file in _files_below(match)]
    return [FileInfo(str(file), stat.st_size, str(stat.st_mtime_ns)) for file, stat in found]


def _files_below(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    children = (child for child in path.iterdir() if not _is_bookkeeping(child.name))
    return [file for child in children for file in _files_below(child)]


def _find_remote(url: str) -> list[FileInfo]:
    system, path = _file_system(url)
    try:
        system.invalidate_cache()
        found: dict[str, Any] = {}
        for match in system.glob(path) if glob.has_magic(path) else [path]:
            details = system.info(match)
            found |= (
                system.find(match, detail=True)
                if details["type"] == "directory"
                else {match: details}
            )
    except FileNotFoundError:
        raise UserError(f"{url} does not exist") from None
    except Exception as error:  # Each file system has errors of its own.
        raise UserError(f"cannot list {url}: {error}") from None
    stamps = ("ETag", "etag", "generation", "LastModified", "mtime", "created")
    return [
        FileInfo(
            system.unstrip_protocol(name), info["size"], str([info.get(key) for key in stamps])
        )
        for name, info in found.items()
        if not name.endswith("/")
        and not any(map(_is_bookkeeping, name[len(_fixed_part(path)) :].split("/")))
    ]


def _file_system(url: str) -> tuple[Any, str]:
    from fsspec.core import url_to_fs

    try:
        return url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise UserError(f"cannot open {url}: {error}") from None


def _fixed_part(pattern: str) -> str:
    """Up to the folder that holds the first wildcard."""
    return re.sub(r"[^/]*[*?[].*", "", pattern)


def _is_bookkeeping(name: str) -> bool:
    """Such as Spark's _SUCCESS, _temporary and .crc files."""
    return name.startswith(("_", ".")) and "=" not in name


def _natural_order(file: FileInfo) -> tuple[list[str | int], str]:
    """day_2 comes before day_10."""
    parts = re.split(r"([0-9]+)", file.name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], file.name
