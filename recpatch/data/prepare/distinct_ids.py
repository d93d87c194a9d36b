"""One pass over a config's files for each distinct id of a column."""

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np
import pyarrow as pa

from recpatch.config.schema.root import Config
from recpatch.data.columns.ids import MISSING, id_codes, is_hashed
from recpatch.data.columns.lists import read_lists
from recpatch.data.columns.times import read_times
from recpatch.data.features.parsing import parse
from recpatch.data.features.vocabulary import RawIdCollector, spelled, spelled_ids
from recpatch.data.io.chunk import BadRows, Chunk
from recpatch.data.io.side_table import concatenated
from recpatch.data.io.source import DataSource

# Codes, and beside them times and columns.
_Entries = tuple[np.ndarray, np.ndarray, list[pa.Array]]


def distinct_ids(config: Config, table: str) -> tuple[np.ndarray, pa.Array]:
    """The codes of all features that read a table, in order, and the text of the hashed ones."""

    def entries() -> Iterator[_Entries]:
        for chunk in _chunks(config):
            for name, feature in config.features.items():
                if config.table_of(name) == table and hasattr(feature, "column"):
                    found: list[pa.Array] = []
                    chunk.read(feature.column, partial(_flatten, feature, found))
                    yield id_codes(found[0]), np.zeros(len(found[0])), [spelled(found[0])]

    codes, _, (texts,) = _last_of_each(entries())
    return codes, texts.filter(is_hashed(codes))


def last_rows(config: Config, key: str, columns: list[str]) -> tuple[pa.Array, Chunk]:
    """Each raw id of the column `key`, and its last row, by the time if there is one."""
    names, time = (
        list(dict.fromkeys([key, *columns])),
        config.data.history and config.data.history.time,
    )

    def entry(chunk: Chunk) -> _Entries:
        read = partial(read_times, day_first=config.data.day_first)
        times = chunk.read(time, read) if time else np.zeros(len(chunk))
        return (
            chunk.read(key, id_codes),
            times,
            [chunk.read(n, lambda column: column) for n in names],
        )

    codes, _, found = _last_of_each(map(entry, _chunks(config)))
    ids = spelled_ids(codes, spelled(found[0].filter(is_hashed(codes))))
    return ids, Chunk.in_memory("the data", pa.table(found, names=names))


def _flatten(feature: object, found: list[pa.Array], column: pa.Array) -> None:
    def note(values: pa.Array) -> np.ndarray:
        found.append(values)
        return np.empty(0)

    if getattr(feature, "separator", None) or getattr(feature, "is_list", False):
        read_lists(column, getattr(feature, "separator", None), note)
    else:
        note(column)


def _chunks(config: Config) -> Iterator[Chunk]:
    """Joined, and without the rows that training skips."""
    source = DataSource(config)
    for found in (found for files in source.files.values() for found in files):
        for chunk in map(Chunk.of, source.blocks(found, None)):
            while len(chunk) and config.data.on_bad_row == "skip":
                try:
                    parse(config, source.joined(chunk), RawIdCollector())
                    break
                except BadRows as bad:
                    chunk = chunk.without(bad.rows)
            if len(chunk):
                yield source.joined(chunk)


def _last_of_each(entries: Iterable[_Entries]) -> _Entries:
    parts: list[_Entries] = []
    for entry in entries:
        parts.append(_merged([entry]))
        # Merging only once the new parts outweigh the old keeps the whole pass near linear.
        if sum(len(part[0]) for part in parts[1:]) > len(parts[0][0]):
            parts = [_merged(parts)]
    return _merged(parts)


def _merged(parts: list[_Entries]) -> _Entries:
    codes, times = np.concatenate([p[0] for p in parts]), np.concatenate([p[1] for p in parts])
    order = np.lexsort([times, codes])
    rows = order[(codes[order] != np.append(codes[order][1:], MISSING)) & (codes[order] != MISSING)]
    columns = zip(*(part[2] for part in parts), strict=True)
    return codes[rows], times[rows], [concatenated(list(column)).take(rows) for column in columns]
