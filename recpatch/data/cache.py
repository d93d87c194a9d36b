"""Encode the data once into memory-mapped arrays, keyed by the files and the config."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from recpatch.config.features import HistoryFeature
from recpatch.config.schema import Config
from recpatch.data.catalogue import make_catalogue
from recpatch.data.cooperation import Job, do_together
from recpatch.data.data_file import DataFile
from recpatch.data.encoder import Encoder
from recpatch.data.parsing import parse
from recpatch.data.raw import RawData
from recpatch.data.rows import Rows, map_rows, write_rows
from recpatch.data.source import Source
from recpatch.data.split import SETS
from recpatch.data.timeline import window_ends
from recpatch.errors import UserError

# Part of the key, so that a change in the encoding makes new caches and misreads no old one.
_FORMAT_VERSION = 1


@dataclass(frozen=True)
class Dataset:
    encoder: Encoder
    sets: dict[str, Rows]
    catalogue: Rows | None

    @classmethod
    def open(cls, config: Config, folder: Path) -> "Dataset":
        found = {path.name: map_rows(path) for path in folder.iterdir() if path.is_dir()}
        timelines = found.pop("timelines").matrices if "timelines" in found else {}
        found = {name: replace(rows, timelines=timelines) for name, rows in found.items()}
        sets = {name: found[name] for name in SETS if name in found}
        return cls(
            Encoder.load(config, folder / "fitted.safetensors"), sets, found.get("catalogue")
        )

    def training_rows(self) -> Rows:
        """SASRec learns from every position of a history, so it takes one row for each window."""
        config, rows = self.encoder.config, self.sets["train"]
        if config.model.type != "sasrec":
            return rows
        (history,) = config.sequence_features.values()
        windows = rows.take(window_ends(rows.matrices["spans"], history.max_length))
        if not len(windows):
            raise config.mistake(("data", "history"), "no user has two training rows")
        return windows


def prepare_dataset(config: Config, heartbeat: Callable[[], None] = lambda: None) -> Dataset:
    """Every rank calls this, and takes its share of the files. `heartbeat` may raise to stop it."""
    source = Source(config)
    folder = config.cache_dir / data_key(config)
    try:
        if not (folder / "encoded").exists():
            folder.mkdir(parents=True, exist_ok=True)
            _Builder(config, source, folder, heartbeat).build()
        return Dataset.open(config, folder / "encoded")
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
        config, data = self.config, self.config.data
        parts = {origin: list(map(map_rows, folders)) for origin, folders in self.parts.items()}
        raw = RawData(config, parts, self.heartbeat)
        encoder = Encoder.fit(config, raw.rows("train"))
        for name in SETS:
            wanted = name in self.parts or data.split.makes(name)
            if wanted and not write_rows(scratch / name, map(encoder.encode, raw.rows(name))):
                path = Path(data.root, data.paths().get(name, data.train))
                cause = "has no rows" if name in self.parts else "has too few rows for data.split"
                raise UserError(f"the {name} set is empty: {path} {cause}")
        if features := _features_with_timelines(config):
            timelines = {name: encoder.look_up(name, raw.in_time_order(name)) for name in features}
            write_rows(scratch / "timelines", [Rows(timelines, {})])
        if task := config.retrieval:
            column, size = config.single_id_features.index(task.item), encoder.table_rows(task.item)
            catalogue = make_catalogue(map_rows(scratch / "train"), column, size)
            encoder.fitted["item_counts"] = catalogue.matrices["counts"]
            write_rows(scratch / "catalogue", [catalogue])
        encoder.save(scratch / "fitted.safetensors")


def _features_with_timelines(config: Config) -> list[str]:
    histories = [f.of for f in config.sequence_features.values() if isinstance(f, HistoryFeature)]
    task = config.retrieval
    return sorted({*histories, *([task.item] if task and task.mask_seen else [])})
