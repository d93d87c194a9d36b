"""Encode the data once into memory-mapped arrays, keyed by the files and the config."""

import json
import shutil
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_hexdigest

from recpatch.config.schema.features import HistoryFeature
from recpatch.config.schema.root import Config
from recpatch.data.features import serving_context
from recpatch.data.features.encoder import Encoder
from recpatch.data.features.encoder_warm_start import EncoderWarmStart
from recpatch.data.features.pretrained import read_pretrained
from recpatch.data.features.serving_context import Histories
from recpatch.data.features.vocabulary import fit_spellings
from recpatch.data.io.source import DataSource
from recpatch.data.mmap_arrays import save_arrays
from recpatch.data.prepare.file_lock_jobs import run_once_across_processes
from recpatch.data.prepare.fingerprint import Fingerprint
from recpatch.data.prepare.item_catalogue import join_rowless_items, make_catalogue
from recpatch.data.prepare.negative_sampling import with_negatives
from recpatch.data.prepare.parse_files import Heartbeat, PartsWriter, ReadingReport
from recpatch.data.prepare.parsed_data import ParsedData
from recpatch.data.prepare.split import SETS
from recpatch.data.prepare.user_timeline import window_ends
from recpatch.data.rows import Rows, map_rows, write_rows
from recpatch.errors import UserError
from recpatch.utils.filesystem import find_files

# Part of the key, so that a change in the encoding makes new caches and misreads no old one.
_FORMAT_VERSION = 4
_NOT_IN_THE_CACHE = {
    "data": {"cache"},
    "features": {
        "__all__": {"pooling", "dim", "init", "frozen", "eviction", "evict_every", "admit_after"}
        | {"dtype", "host_cache"}
    },
    "tasks": {"__all__": {"weight", "loss", "k"}},
}


@dataclass(frozen=True)
class Dataset:
    encoder: Encoder
    sets: dict[str, Rows]
    catalogue: Rows | None
    pretrained: dict[str, Rows]
    report: ReadingReport
    # Of the files' names and times, of their rows, and of what an older run handed down.
    key: str
    fingerprint: str
    inherited: str | None
    context_file: Path

    @classmethod
    def open(cls, config: Config, folder: Path, key: str, inherited: str | None) -> "Dataset":
        found = {path.name: map_rows(path) for path in folder.iterdir() if path.is_dir()}
        timelines = found.pop("timelines").matrices if "timelines" in found else {}
        found = {name: replace(rows, timelines=timelines) for name, rows in found.items()}
        return cls(
            Encoder.load(config, folder / "fitted.safetensors"),
            {name: found[name] for name in SETS if name in found},
            found.get("catalogue"),
            {
                name: found[f"pretrained-{index}"]
                for index, name in enumerate(config.pretrained_files)
            },
            ReadingReport.load(folder),
            key,
            (folder / "fingerprint").read_text(),
            inherited,
            folder / serving_context.FILE,
        )

    def training_rows(self) -> Rows:
        """SASRec learns from every position of a history, so it takes one row for each window."""
        config, rows = self.encoder.config, self.sets["train"]
        if config.model.type != "sasrec":
            return rows
        (history,) = config.sequence_features.values()
        windows = rows.take(window_ends(rows.matrices["spans"], history.max_length))
        if not len(windows):
            raise config.error(("data", "history"), "no user has two training rows")
        return windows


def prepare_dataset(
    config: Config,
    heartbeat: Heartbeat = lambda status: None,
    inheritance: EncoderWarmStart | None = None,
    key: str | None = None,
) -> Dataset:
    """Every rank calls this, and takes its share of the files. A `key` is of a completed config."""
    if key is None:
        config = DataSource(config).completed_config()
        key = data_key(config)
    inherited = inheritance.key if inheritance else None
    folder = config.cache_dir / "-".join(filter(None, [key, inherited]))
    try:
        if not (folder / "encoded").exists():
            folder.mkdir(parents=True, exist_ok=True)
            source = DataSource(config)
            parts = PartsWriter(source, folder, heartbeat).write()
            job = partial(_encode, source, parts, heartbeat, inheritance)
            run_once_across_processes(
                {folder / "encoded": job}, lambda: heartbeat("Encoding the data")
            )
            # The folders stay, to tell a slower process that those jobs are done.
            for spent in folder.glob("raw-*/*.bin"):
                spent.unlink(missing_ok=True)
        return Dataset.open(config, folder / "encoded", key, inherited)
    except OSError as error:
        raise UserError(f"cannot use the cache {folder} (data.cache moves it): {error}") from None


def data_key(config: Config) -> str:
    """Changes whenever the encoded rows might."""
    files = [
        [vars(file) for file in find_files(config.data.root, path)]
        for path in config.files().values()
    ]
    settings = config.model_dump(include={"data", "features", "tasks"}, exclude=_NOT_IN_THE_CACHE)  # type: ignore[arg-type]
    dims = [config.dim_of(name) for name in config.pretrained_files]
    return xxh3_64_hexdigest(json.dumps([_FORMAT_VERSION, files, settings, dims]).encode())


def _encode(
    source: DataSource,
    parts: dict[str, list[Path]],
    heartbeat: Heartbeat,
    inheritance: EncoderWarmStart | None,
    folder: Path,
) -> None:
    config = source.config
    raw = ParsedData(config, parts, heartbeat)
    encoder = Encoder.fit(config, raw.rows("train"))
    if inheritance:
        inheritance.apply(encoder)
    encoder.missing_words = source.missing_words()
    fit_spellings(encoder, parts["train"], inheritance.encoder if inheritance else None)
    for name, task in config.labelled_tasks.items():
        if getattr(task, "positive", None) is not None and not encoder.label_moments(name)[0]:
            problem = f"no training row has this value in column {task.column!r}"
            raise config.error(("tasks", name, "positive"), problem)
    fingerprint = Fingerprint()
    for name in raw.set_names:
        write_rows(folder / name, map(encoder.encode, fingerprint.passing(name, raw.rows(name))))
    (folder / "fingerprint").write_text(str(fingerprint))
    histories, catalogue = None, None
    if features := _features_with_timelines(config):
        timelines = {name: encoder.look_up(name, raw.in_time_order(name)) for name in features}
        write_rows(folder / "timelines", [Rows(timelines, {})])
        histories = Histories.of(*raw.events(), timelines)
    if needs_items := config.retrieval or config.data.negatives:
        column, size = (
            config.single_id_features.index(needs_items.item),
            encoder.table_rows(needs_items.item),
        )
        catalogue = make_catalogue(map_rows(folder / "train"), column, size)
        if config.model.type == "two_tower":
            raw.report.notes += join_rowless_items(catalogue, encoder)
        encoder.fitted["item_counts"] = catalogue.matrices["counts"]
        write_rows(folder / "catalogue", [catalogue])
        if config.data.negatives:
            _add_negatives(config, encoder, catalogue, [folder / name for name in raw.set_names])
    for index, name in enumerate(config.pretrained_files):
        write_rows(folder / f"pretrained-{index}", [read_pretrained(config, name, encoder)])
    encoder.save(folder / "fitted.safetensors")
    if catalogue and "spans" in catalogue.matrices:  # They point into the timelines above.
        catalogue.matrices["spans"][:] = 0
    save_arrays(
        folder / serving_context.FILE, serving_context.Context(histories, catalogue).arrays()
    )
    raw.report.save(folder)


def _add_negatives(config: Config, encoder: Encoder, catalogue: Rows, sets: list[Path]) -> None:
    assert config.data.negatives is not None
    if np.count_nonzero(catalogue.matrices["counts"]) < 2:
        raise config.error(("data", "negatives"), "the training rows hold only one item")
    for salt, folder in enumerate(sets):
        clicks = folder.rename(folder.with_name("clicks"))
        slices = map_rows(clicks).slices(growth=config.data.negatives.count + 1)
        write_rows(
            folder, (with_negatives(config, rows, catalogue, salt, at) for at, rows in slices)
        )
        shutil.rmtree(clicks)
    encoder.fitted["mean/labels"] = (
        map_rows(sets[0]).matrices["labels"].mean(axis=0, dtype=np.float64)
    )


def _features_with_timelines(config: Config) -> list[str]:
    histories = [f.of for f in config.sequence_features.values() if isinstance(f, HistoryFeature)]
    task = config.retrieval
    return sorted({*histories, *([task.item] if task and task.mask_seen else [])})
