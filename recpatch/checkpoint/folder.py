"""A checkpoint's files: their checksums, and the marker that makes them a checkpoint.

A save fills a folder inside the checkpoint's own and is complete once the marker is there. The
files then move up, which anyone can finish, so a kill leaves the old checkpoint or the new one.
"""

import json
import os
import shutil
from pathlib import Path

from xxhash import xxh3_64

from recpatch.errors import UserError
from recpatch.utils.atomic_io import atomic_write_text, flush

FORMAT_VERSION = 1
MARKER, FACTS, _INDEX, _STAGING = "complete.json", "state.json", ".metadata", ".saving"
_SHARDS = "__*.distcp"


class DamagedCheckpoint(UserError):
    """A file is not as it was written."""


def is_complete(folder: Path) -> bool:
    return (folder / MARKER).exists() or (folder / _STAGING / MARKER).exists()


def was_saved(folder: Path) -> bool:
    """Even if it has lost its marker since. An unfinished save has all its files further down."""
    return is_complete(folder) or any(folder.glob(_SHARDS)) or (folder / FACTS).exists()


def staging_of(folder: Path) -> Path:
    return folder / _STAGING


def prepare(folder: Path) -> None:
    publish(folder)
    for name in (_INDEX, FACTS) if not is_complete(folder) else ():
        if (folder / name).exists():
            raise UserError(f"a checkpoint would overwrite {folder / name}; choose another folder")
    shutil.rmtree(staging_of(folder), ignore_errors=True)
    staging_of(folder).mkdir(parents=True)


def checksums_of_rank(folder: Path, rank: int) -> dict[str, str]:
    files = staging_of(folder).glob(f"__{rank}_*.distcp")
    return {file.name: _checksum(file) for file in files}


def commit(folder: Path, facts: str, checksums: dict[str, str]) -> None:
    staging = staging_of(folder)
    for name in (name for name in checksums if not (staging / name).exists()):
        raise UserError(f"the first rank cannot see {name}; {folder} must be on shared storage")
    atomic_write_text(staging / FACTS, facts)
    checksums = checksums | {name: _checksum(staging / name) for name in (FACTS, _INDEX)}
    marker = {"format_version": FORMAT_VERSION, "xxh3_64": checksums}
    atomic_write_text(staging / MARKER, json.dumps(marker, indent=2))
    flush(staging)
    publish(folder)


def publish(folder: Path) -> None:
    """Move a complete save up, or what is left of one."""
    staging = staging_of(folder)
    if not (staging / MARKER).exists():
        return
    names = listed_files(staging)
    for name in filter(lambda name: (staging / name).exists(), names):
        os.replace(staging / name, folder / name)
    for outdated in (file for file in folder.glob(_SHARDS) if file.name not in names):
        outdated.unlink()
    os.replace(staging / MARKER, folder / MARKER)
    shutil.rmtree(staging, ignore_errors=True)
    flush(folder)


def remove(folder: Path) -> None:
    """Under another name, so that a kill leaves nothing that looks damaged."""
    doomed = folder.with_name(".removing")
    shutil.rmtree(doomed, ignore_errors=True)
    shutil.rmtree(folder.rename(doomed), ignore_errors=True)


def listed_files(folder: Path) -> dict[str, str]:
    if not (folder / MARKER).is_file():
        raise DamagedCheckpoint(f"{folder} holds no complete checkpoint: there is no {MARKER}")
    try:
        marker = json.loads((folder / MARKER).read_bytes())
        if (version := marker["format_version"]) > FORMAT_VERSION:
            raise UserError(f"{folder} has format {version}, which takes a newer recpatch")
        return {name: marker["xxh3_64"][name] for name in (*marker["xxh3_64"], FACTS, _INDEX)}
    except UserError:
        raise
    except (ValueError, LookupError, TypeError):
        raise DamagedCheckpoint(f"{folder / MARKER} is damaged") from None


def verify(folder: Path, checksums: dict[str, str]) -> None:
    for name, checksum in checksums.items():
        if not (folder / name).is_file():
            raise DamagedCheckpoint(f"{folder / name} is missing")
        if _checksum(folder / name) != checksum:
            raise DamagedCheckpoint(f"{folder / name} is cut short or altered: wrong checksum")


def _checksum(path: Path) -> str:
    digest = xxh3_64()
    with path.open("rb") as file:
        while data := file.read(2**20):
            digest.update(data)
    return digest.hexdigest()
