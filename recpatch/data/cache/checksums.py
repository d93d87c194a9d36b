"""Notice damage to the cache. Each job's folder lists checksums of all that the job wrote."""

import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_64

_FILE = "checksums.json"
_READ_BYTES = 2**20
# A large file has several checksums, so that the ranks can share them.
_RANGE_BYTES = 2**28


class Checksum(NamedTuple):
    """Covers a range of a file. One that reaches past the file's end covers its size too."""

    path: Path
    start: int
    stop: int
    digest: str

    @classmethod
    def of(cls, path: Path, start: int, stop: int) -> "Checksum":
        digest = xxh3_64()
        with open(path, "rb", buffering=0) as file:
            file.seek(start)
            while piece := file.read(min(_READ_BYTES, stop - file.tell())):
                digest.update(piece)
        return cls(path, start, stop, digest.hexdigest())


def write_checksums(folder: Path, known: Iterable[Checksum] = ()) -> None:
    """List the `known` checksums, and add some for the folder's files that they do not name.

    The known ones may be of files in the folder's siblings.
    """
    checksums = list(known)
    for path in sorted(set(folder.iterdir()) - {checksum.path for checksum in checksums}):
        for start in range(0, path.stat().st_size + 1, _RANGE_BYTES):
            checksums.append(Checksum.of(path, start, start + _RANGE_BYTES))
    listed = [
        (path.name if path.parent == folder else f"../{path.parent.name}/{path.name}", *rest)
        for path, *rest in checksums
    ]
    (folder / _FILE).write_text(json.dumps(listed))


def read_checksums(folder: Path) -> list[Checksum]:
    listed = json.loads((folder / _FILE).read_text())
    return [Checksum(Path(os.path.normpath(folder / name)), *rest) for name, *rest in listed]


def is_intact(folder: Path, share: slice, on_progress: Callable[[], None]) -> bool:
    """Return whether the files still hold what a job wrote, by a share of its checksums."""
    try:
        for checksum in read_checksums(folder)[share]:
            on_progress()
            if Checksum.of(checksum.path, checksum.start, checksum.stop) != checksum:
                return False
    except (FileNotFoundError, ValueError, TypeError):
        return False
    return True


def discard(folder: Path) -> bool:
    """Delete a folder, which no process then sees half deleted. Returns whether it was there."""
    trash = folder.with_name(f".trash-{uuid.uuid4().hex}")
    try:
        folder.rename(trash)
    except FileNotFoundError:
        return False
    shutil.rmtree(trash, ignore_errors=True)
    return True
