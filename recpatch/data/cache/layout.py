"""The folders of a cache, and its record of which run uses which.

DATASET_KEY/JOB/         the encoded rows of one config and one list of files
files/GROUP_KEY/SPLIT/   the parsed rows of a file, or of a run of small files
uses/NAME.json           one run's use of one dataset
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from recpatch.data.cache.keys import CacheKeys
from recpatch.utils.atomic_io import atomic_write_text

# A warm start's dataset also has the key of what it inherited.
_KEY_FOLDER = re.compile(r"[0-9a-f]{16}(-[0-9a-f]{16})?|\.trash-[0-9a-f]{32}")


@dataclass(frozen=True)
class CacheUse:
    record: Path
    run_folder: Path
    dataset_key: str
    # The dataset's folder, and those of the parsed files that it was made from.
    folders: list[Path]


@dataclass(frozen=True)
class CacheFolder:
    path: Path

    def dataset(self, key: str, inherited: str | None) -> Path:
        return self.path / (f"{key}-{inherited}" if inherited else key)

    def parsed(self, group_key: str) -> Path:
        return self.path / "files" / group_key

    def entries(self) -> Iterator[Path]:
        """Yield the folders of all datasets and parsed files, and nothing that is not ours."""
        for path in (*self.path.glob("*"), *self.path.glob("files/*")):
            # Each job leaves its lock file.
            if _KEY_FOLDER.fullmatch(path.name) and any(path.glob(".*.lock")):
                yield path

    def record_use(self, run_folder: Path, keys: CacheKeys, inherited: str | None) -> None:
        dataset = self.dataset(keys.dataset, inherited)
        folders = [dataset, *(self.parsed(group.key) for group in keys.distinct_groups)]
        use = {
            # Relative, so that a run and its cache can be moved together.
            "run": os.path.relpath(run_folder.resolve(), self.path.resolve()),
            "dataset": keys.dataset,
            "folders": [str(folder.relative_to(self.path)) for folder in folders],
        }
        text = json.dumps(use)
        record = self.path / "uses" / f"{xxh3_64_hexdigest(text.encode())}.json"
        with suppress(OSError):  # A cache that is complete may be read-only.
            record.parent.mkdir(parents=True, exist_ok=True)
            atomic_write_text(record, text)

    def uses(self) -> Iterator[CacheUse]:
        for record in self.path.glob("uses/*.json"):
            with suppress(ValueError, LookupError, TypeError):  # A damaged one counts for nothing.
                use = json.loads(record.read_text())
                run_folder = (self.path / use["run"]).resolve()
                folders = [self.path / name for name in use["folders"]]
                yield CacheUse(record, run_folder, use["dataset"], folders)


def finished_jobs(entry: Path) -> list[Path]:
    return sorted(path for path in entry.glob("[!.]*") if path.is_dir())
