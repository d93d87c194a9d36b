"""Encode the data once into memory-mapped arrays, keyed by the files and the config."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_hexdigest

from recpatch.config.schema import Config
from recpatch.data.cooperation import Job, do_together
from recpatch.data.data_file import DataFile
from recpatch.data.encoder import Encoder
from recpatch.data.parsing import parse
from recpatch.data.rows import Rows, map_rows, write_rows
from recpatch.data.source import Source
from recpatch.data.split import SETS, sets_by_row
from recpatch.errors import UserError

# Part of the key, so that a change in the encoding makes new caches and misreads no old one.
_FORMAT_VERSION = 1


@dataclass(frozen=True)
class Dataset:
    encoder: Encoder
    sets: dict[str, Rows]


def prepare_dataset(config: Config, heartbeat: Callable[[], None] = lambda: None) -> Dataset:
    """Every rank calls this, and takes its share of the files. `heartbeat` may raise to stop it."""
    source = Source(config)
    folder = config.cache_dir / data_key(config)
    try:
        if not (folder / "encoded").exists():
            folder.mkdir(parents=True, exist_ok=True)
            _Builder(config, source, folder, heartbeat).build()
        encoded = folder / "encoded"
        sets = {name: map_rows(encoded / name) for name in SETS if (encoded / name).exists()}
        return Dataset(Encoder.load(config, encoded / "fitted.safetensors"), sets)
    except OSError as error:
        raise UserError(f"cannot use the cache {folder} (data.cache moves it): {error}") from None


def data_key(config: Config) -> str:
    """Changes whenever the encoded rows might."""
    source = Source(config)
    groups = [*source.files.values(), *(side.files for side in source.side_tables)]
    files = [
        [(str(file.path), (stat := file.path.stat()).st_size, stat.st_mtime_ns) for file in group]
        for group in groups
    ]
    settings = config.model_dump(
        include={"data", "features", "tasks"},
        exclude={
            "data": {"cache"},
            "features": {"__all__": {"pooling"}},
            "tasks": {"__all__": {"weight", "loss"}},
        },
    )
    return xxh3_64_hexdigest(json.dumps([_FORMAT_VERSION, files, settings]).encode())


class _Builder:
    """Parses each file to raw rows, and then fits the encoder on those and encodes them."""

    def __init__(
        self, config: Config, source: Source, folder: Path, heartbeat: Callable[[], None]
    ) -> None:
        self.config, self.source, self.folder, self.heartbeat = config, source, folder, heartbeat
        self.parts = {
            origin: {folder / f"raw-{origin}-{index}": file for index, file in enumerate(files)}
            for origin, files in source.files.items()
        }

    def build(self) -> None:
        files = {part: file for parts in self.parts.values() for part, file in parts.items()}
        jobs: dict[Path, Job] = {part: partial(self._parse, file) for part, file in files.items()}
        do_together(jobs, self.heartbeat)
        do_together({self.folder / "encoded": self._encode}, self.heartbeat)
        # The empty folders stay, to tell a slower process that those jobs are done.
        for spent in [path for part in files for path in part.glob("*")]:
            spent.unlink(missing_ok=True)

    def _parse(self, file: DataFile, scratch: Path) -> None:
        def pieces() -> Iterator[Rows]:
            for chunk in self.source.chunks(file):
                self.heartbeat()
                yield parse(self.config, chunk)

        write_rows(scratch, pieces())

    def _encode(self, scratch: Path) -> None:
        encoder = Encoder.fit(self.config, self._raw_rows("train"))
        encoder.save(scratch / "fitted.safetensors")
        data = self.config.data
        for name in SETS:
            wanted = name in self.parts or getattr(data.split, name)
            if wanted and not write_rows(scratch / name, map(encoder.encode, self._raw_rows(name))):
                path = Path(data.root, data.paths().get(name, data.train))
                cause = "has no rows" if name in self.parts else "has too few rows for data.split"
                raise UserError(f"the {name} set is empty: {path} {cause}")

    def _raw_rows(self, name: str) -> Iterator[Rows]:
        origin = name if name in self.parts else "train"
        first_row = 0
        for part in map(map_rows, self.parts[origin]):
            if not part.matrices:
                continue
            for start, rows in part.slices():
                self.heartbeat()
                if origin == "train":
                    numbers = first_row + start + np.arange(len(rows))
                    sets = sets_by_row(self.config.data.split, numbers)
                    rows = rows.take(np.flatnonzero(sets == SETS.index(name)))
                yield rows
            first_row += len(part)
