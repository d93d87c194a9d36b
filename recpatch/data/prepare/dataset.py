"""Encode a config's data once into a cache of memory-mapped arrays, and open that cache."""

import inspect
import json
import shutil
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_hexdigest

from recpatch.config.feature_roles import FeatureRoles
from recpatch.config.registry import is_own_type
from recpatch.config.root import Config
from recpatch.data.columns.ids import id_codes
from recpatch.data.features import serving_context
from recpatch.data.features.encoder import (
    CATALOGUE,
    LISTED,
    RAW_SAMPLE,
    UNAVAILABLE,
    Encoder,
    EncoderWarmStart,
)
from recpatch.data.features.pretrained import add_pretrained_ids, read_pretrained
from recpatch.data.features.serving_context import ServingContext
from recpatch.data.features.vocabulary import store_raw_ids
from recpatch.data.io.source import DataSource
from recpatch.data.mmap_arrays import save_arrays
from recpatch.data.prepare.carried_events import read_carried_events
from recpatch.data.prepare.file_lock_jobs import run_once_across_processes
from recpatch.data.prepare.find_classes import fit_encoder
from recpatch.data.prepare.item_catalogue import (
    find_items,
    item_table_keys,
    join_items_without_rows,
    listed_items,
    make_catalogue,
    unused_rows,
)
from recpatch.data.prepare.negative_sampling import with_negatives
from recpatch.data.prepare.parse_files import Heartbeat, ReadingReport, parse_files
from recpatch.data.prepare.parsed_data import Fingerprint, ParsedData
from recpatch.data.prepare.split import SETS
from recpatch.data.prepare.stored_events import write_timelines
from recpatch.data.prepare.user_timeline import window_ends
from recpatch.data.rows import Rows, map_rows, write_rows
from recpatch.data.timelines import Timelines
from recpatch.errors import UserError
from recpatch.utils.filesystem import find_files

# Part of the key, so that a change in the encoding makes new caches and misreads no old one.
_CACHE_VERSION = 6
_RAW_SAMPLE_ROWS = 500


@dataclass(frozen=True)
class Dataset:
    encoder: Encoder
    # The encoded rows of "train", and of "eval" and "test" if there are any.
    sets: dict[str, Rows]
    # One row for each item, for retrieval and for sampled negatives.
    catalogue: Rows | None
    pretrained: dict[str, Rows]
    report: ReadingReport
    # A hash of the config and of the files' names, sizes and times.
    key: str
    # A hash of the parsed rows themselves.
    fingerprint: str
    # The key of the encoder that a warm start inherited from.
    inherited: str | None
    context_file: Path

    @classmethod
    def open(cls, config: Config, folder: Path, key: str, inherited: str | None) -> "Dataset":
        stored = {path.name: map_rows(path) for path in folder.iterdir() if path.is_dir()}
        if "timelines" in stored:
            timelines = Timelines(stored.pop("timelines"))
            stored = {name: replace(rows, timelines=timelines) for name, rows in stored.items()}
        return cls(
            encoder=Encoder.load(config, folder / "fitted.safetensors"),
            sets={name: stored[name] for name in SETS if name in stored},
            catalogue=stored.get("catalogue"),
            pretrained={
                name: stored[f"pretrained-{index}"]
                for index, name in enumerate(config.pretrained_files)
            },
            report=ReadingReport.load(folder),
            key=key,
            fingerprint=(folder / "fingerprint").read_text(),
            inherited=inherited,
            context_file=folder / serving_context.FILE,
        )

    def training_rows(self) -> Rows:
        """A model that learns from every position of a history takes one row for each window."""
        config, rows = self.encoder.config, self.sets["train"]
        if not config.model.trains_on_windows:
            return rows
        (history,) = config.history_features.values()
        windows = rows.take(window_ends(rows.matrices["spans"], history.max_length))
        if not len(windows):
            raise config.error(("data", "history"), "no user has two training rows")
        return windows


def prepare_dataset(
    source: DataSource,
    heartbeat: Heartbeat = lambda status: None,
    warm_start: EncoderWarmStart | None = None,
    key: str | None = None,
) -> Dataset:
    """Open the source's cache, and build it first if need be.

    Processes that call this at the same time share the work. `key` is `data_key(source)`, if one
    rank has computed that for all.
    """
    key = key or data_key(source)
    inherited = warm_start.key if warm_start else None
    folder = source.config.cache_dir / (f"{key}-{inherited}" if inherited else key)
    try:
        if not (folder / "encoded").exists():
            _build_cache(source, folder, heartbeat, warm_start)
        return Dataset.open(source.config, folder / "encoded", key, inherited)
    except OSError as error:
        raise UserError(f"cannot use the cache {folder} (data.cache moves it): {error}") from None


def data_key(source: DataSource) -> str:
    """Return a hash that changes whenever the encoded rows might."""
    config = source.config
    files = [
        *source.files.values(),
        *(side.found for side in source.side_tables),
        *(find_files(config.data.root, file.path) for file in config.pretrained_files.values()),
    ]
    readers = [*config.features.values(), *config.tasks.values()]
    roles = FeatureRoles(config)
    inputs = {
        "version": _CACHE_VERSION,
        "files": [[vars(file) for file in group] for group in files],
        "data": config.data.model_dump(exclude={"cache"}),
        "names": [list(config.features), list(config.tasks)],
        "options": [reader.cached_options() for reader in readers],
        "code": [_module_text(type(reader)) for reader in readers if is_own_type(reader.type)],
        "pretrained_dims": [config.dim_of(name) for name in config.pretrained_files],
        "has_item_tower": config.has_item_tower,
        "samples_negatives": config.samples_negatives,
        "item_features": sorted(config.item_features) if config.samples_negatives else None,
        "pretrained_ids": config.tables_with_all_pretrained_ids,
        "events": [config.hides_ties, roles.of_events, roles.timed, config.keeps_only_events],
    }
    # Only where there are any, so that other configs keep their caches.
    if config.model.raw_columns:
        inputs["raw_columns"] = config.model.raw_columns
    if config.own_metric_group_columns:
        inputs["metric_groups"] = list(config.own_metric_group_columns.values())
    return xxh3_64_hexdigest(json.dumps(inputs).encode())


def _module_text(cls: type) -> str:
    """A user who edits a type of their own must not get the rows that its old code encoded."""
    try:
        return Path(inspect.getfile(cls)).read_text("utf-8", errors="replace")
    except (OSError, TypeError):
        raise UserError(f"{cls.__name__} has no source file; move it to a .py file") from None


def _build_cache(
    source: DataSource, folder: Path, heartbeat: Heartbeat, warm_start: EncoderWarmStart | None
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    parts = parse_files(source, folder, heartbeat)
    encode = partial(_encode, source, parts, heartbeat, warm_start)
    run_once_across_processes({folder / "encoded": encode}, lambda: heartbeat("Encoding the data"))
    # The parts' folders stay, to tell a slower process that those jobs are done.
    for parsed_array in folder.glob("raw-*/*.bin"):
        parsed_array.unlink(missing_ok=True)


def _encode(
    source: DataSource,
    parts: dict[str, list[Path]],
    heartbeat: Heartbeat,
    warm_start: EncoderWarmStart | None,
    folder: Path,
) -> None:
    """Fit the encoder on the parsed parts, and write all that `Dataset.open` reads."""
    config = source.config
    older, carried, notes = None, None, list[str]()
    if warm_start:
        older = warm_start.encoder
        carried, notes = read_carried_events(
            config, older, warm_start.context, warm_start.is_resumed
        )
    parsed = ParsedData(config, parts, heartbeat, carried)
    encoder, id_columns = add_pretrained_ids(fit_encoder(source, parsed, older))
    encoder.missing_words = source.missing_words()
    if config.retrieval and config.samples_negatives:
        listed = listed_items(config, source.side_tables)
        encoder.fitted[CATALOGUE] = find_items(encoder, parsed.rows("train"), listed, older)
        id_columns += [(config.retrieval.item, column) for column in listed]
    histories = write_timelines(encoder, parsed, carried, folder / "timelines")
    parsed.report.notes += carried.notes if carried else notes
    store_raw_ids(encoder, chain.from_iterable(parts.values()), older, id_columns)
    for name, task in config.pointwise_tasks.items():
        mean, _ = encoder.label_moments(name)
        with config.locating_errors("tasks", name):
            task.check_training_labels(mean)

    fingerprint = Fingerprint()
    for name in parsed.set_names:
        write_rows(folder / name, map(encoder.encode, fingerprint.track(name, parsed.rows(name))))
    (folder / "fingerprint").write_text(fingerprint.hexdigest())

    if config.model.raw_columns:
        raw = map_rows(folder / "train").matrices["raw"]
        encoder.fitted[RAW_SAMPLE] = raw[:: max(1, len(raw) // _RAW_SAMPLE_ROWS)].copy()

    catalogue = _write_catalogue(source, encoder, parsed.report, folder)
    if config.retrieval:
        _record_items(source, encoder, older, folder)
    if catalogue and config.data.negatives:
        _add_negatives(encoder, catalogue, [folder / name for name in parsed.set_names])
    for index, name in enumerate(config.pretrained_files):
        write_rows(folder / f"pretrained-{index}", [read_pretrained(encoder, name)])

    encoder.save(folder / "fitted.safetensors")
    if catalogue and "spans" in catalogue.matrices:
        # They point into the cache's timelines, and the serving context sorts its own anew.
        catalogue.matrices["spans"][:] = 0
    save_arrays(folder / serving_context.FILE, ServingContext(histories, catalogue).to_arrays())
    parsed.report.save(folder)


def _write_catalogue(
    source: DataSource, encoder: Encoder, report: ReadingReport, folder: Path
) -> Rows | None:
    config = source.config
    needs_items = config.retrieval or config.data.negatives
    if not needs_items:
        return None
    column = config.single_id_features.index(needs_items.item)
    catalogue = make_catalogue(map_rows(folder / "train"), column, encoder.item_count)
    if config.has_item_tower:
        report.notes += join_items_without_rows(catalogue, encoder, source.side_tables)
    if config.samples_negatives:
        catalogue.matrices["ids"][:, column] = encoder.look_up(needs_items.item, encoder.item_codes)
    encoder.fitted["item_counts"] = catalogue.matrices["counts"]
    write_rows(folder / "catalogue", [catalogue])
    return catalogue


def _record_items(
    source: DataSource, encoder: Encoder, older: Encoder | None, folder: Path
) -> None:
    """Record which items a side table has ever listed, and which rows of a `size` are no items."""
    config = source.config
    assert config.retrieval is not None
    codes = list(map(id_codes, item_table_keys(config, source.side_tables)))
    if older and LISTED in older.fitted:
        codes.append(older.fitted[LISTED])
    encoder.fitted[LISTED] = np.unique(np.concatenate([np.empty(0, np.int64), *codes]))
    table = config.table_of(config.retrieval.item)
    if config.table_owner(table).lookup == "size":
        more = list(map(id_codes, listed_items(config, source.side_tables)))
        if table in config.pretrained_files:
            more.append(read_pretrained(encoder, table).matrices["rows"])
        encoder.fitted[UNAVAILABLE] = unused_rows(encoder, map_rows(folder / "train"), more, older)


def _add_negatives(encoder: Encoder, catalogue: Rows, set_folders: list[Path]) -> None:
    """Write each set again, with sampled negatives after each of its rows."""
    config = encoder.config
    assert config.data.negatives is not None
    if np.count_nonzero(catalogue.matrices["counts"]) < 2:
        raise config.error(("data", "negatives"), "the training rows hold only one item")
    for salt, folder in enumerate(set_folders):
        clicks = folder.rename(folder.with_name("clicks"))
        slices = map_rows(clicks).slices(growth=config.data.negatives.count + 1)
        sampled = (with_negatives(config, rows, catalogue, salt, first) for first, rows in slices)
        write_rows(folder, sampled)
        shutil.rmtree(clicks)
    training_labels = map_rows(set_folders[0]).matrices["labels"]
    encoder.fitted["mean/labels"] = np.asarray(np.nanmean(training_labels, 0, np.float64))
