"""Files that are whole or absent, whenever the process dies."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from recpatch.errors import UserError


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yields a file to write, which takes the place of `path` if the block ends well."""
    unfinished = path.with_name(f".{path.name}.unfinished")
    try:
        yield unfinished
        flush(unfinished)
        os.replace(unfinished, path)
    finally:
        unfinished.unlink(missing_ok=True)


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot write to {path}: {error.strerror or error}") from None


def atomic_write_text(path: Path, text: str) -> None:
    with atomic_write(path) as unfinished:
        unfinished.write_text(text, "utf-8")


def flush(path: Path) -> None:
    """Of a file or a folder, so that it also outlives a loss of power."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_new(folder: Path, contents: Mapping[str, Iterable[bytes]]) -> list[Path]:
    paths = [folder / name for name in contents]
    for path in filter(Path.exists, paths):
        raise UserError(f"{path} exists already; choose another place")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path, blocks in zip(paths, contents.values(), strict=True):
            with atomic_write(path) as unfinished, unfinished.open("wb") as file:
                file.writelines(blocks)
    except OSError as error:
        raise UserError(f"cannot write to {folder}: {error}") from None
    return paths
