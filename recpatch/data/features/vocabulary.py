"""Keep the raw text of a vocabulary's ids, since the code of a text id is only its hash.

A vocabulary is sorted by code, and hashed codes are the highest, so its text ids come last.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recpatch.config.root import Config
from recpatch.data.columns.ids import as_text, is_hashed
from recpatch.data.features.encoder import Encoder

_FILE = "spellings.bin"
_SCHEMA = pa.schema({"table": pa.string(), "code": pa.int64(), "text": pa.large_string()})


class RawIdCollector:
    """Records the text of each hashed id while a part of a file is parsed."""

    def __init__(self, config: Config) -> None:
        self._tables = {n for n, f in config.sparse_features.items() if f.lookup == "vocabulary"}
        self._tables.update(map(label_table, config.tasks_without_classes))
        self._batches: list[pa.RecordBatch] = []

    def add(self, table: str, codes: np.ndarray, column: pa.Array) -> None:
        if table not in self._tables:
            return
        rows = np.flatnonzero(is_hashed(codes))
        if len(rows):
            distinct, first = np.unique(codes[rows], return_index=True)
            self._batches.append(_record_batch(table, distinct, id_texts(column.take(rows[first]))))

    def flush(self, folder: Path) -> None:
        with open(folder / _FILE, "ab") as file:
            file.writelines(batch.serialize() for batch in self._batches)
        self._batches = []


def label_table(task: str) -> str:
    """Return the name that a task's labels are collected under, which no feature has."""
    return f"\0{task}"


def collected_label_texts(task: str, codes: np.ndarray, folders: Iterable[Path]) -> dict[int, str]:
    """Return the first text that was collected for each of these codes of a task's labels."""
    texts: dict[int, str] = {}
    for batch in _collected_batches(None, folders):
        if len(texts) == len(codes):
            break
        if batch["table"][0].as_py() == label_table(task):
            for row in batch.filter(np.isin(batch["code"].to_numpy(), codes)).to_pylist():
                texts.setdefault(row["code"], row["text"])
    return texts


def id_texts(column: pa.Array) -> pa.Array:
    return pc.utf8_trim_whitespace(as_text(column)).cast(pa.large_string())


def store_raw_ids(encoder: Encoder, folders: Iterable[Path], older: Encoder | None) -> None:
    """Add to `encoder.fitted` the first text that was collected for each id of each vocabulary."""
    names = _features_with_raw_ids(encoder.config)
    lacks_text = {name: is_hashed(encoder.fitted_of(name)["vocabulary"]) for name in names}
    batches: dict[str, list[pa.RecordBatch]] = {name: [] for name in names}
    for batch in _collected_batches(older, folders):
        name = batch["table"][0].as_py()
        if name in batches:
            rows = encoder.look_up(name, batch["code"].to_numpy())
            known = np.flatnonzero(rows >= 0)
            batches[name].append(batch.take(known[lacks_text[name][rows[known]]]))
            lacks_text[name][rows[known]] = False
    for name in names:
        _store_texts(encoder, name, pa.Table.from_batches(batches[name], _SCHEMA))


def raw_ids(encoder: Encoder, feature: str) -> pa.Array:
    """Return the id of each row of a table. Without a vocabulary, that is the row's number."""
    name = encoder.config.table_of(feature)
    if encoder.config.table_owner(name).lookup != "vocabulary":
        return pa.array(np.arange(encoder.table_rows(name)))
    return codes_as_raw_ids(encoder.fitted_of(name)["vocabulary"], _load_texts(encoder, name))


def codes_as_raw_ids(sorted_codes: np.ndarray, texts: pa.Array) -> pa.Array:
    """`texts` are those of the hashed codes. If there are any, all ids come out as text."""
    numbers = pa.array(sorted_codes[~is_hashed(sorted_codes)])
    return pa.concat_arrays([numbers.cast(texts.type), texts]) if len(texts) else numbers


def _features_with_raw_ids(config: Config) -> list[str]:
    features = config.sparse_features.items()
    return [name for name, f in features if f.lookup == "vocabulary" and not f.is_cross]


def _store_texts(encoder: Encoder, name: str, collected: pa.Table) -> None:
    vocabulary = encoder.fitted_of(name)["vocabulary"]
    hashed_codes = pa.array(vocabulary[is_hashed(vocabulary)])
    positions = pc.index_in(hashed_codes, collected["code"].combine_chunks())
    texts = collected["text"].combine_chunks().take(positions).fill_null("")
    ends = np.cumsum(pc.binary_length(texts).to_numpy(), dtype=np.int64)
    size = ends[-1] if len(ends) else 0
    characters = np.frombuffer(texts.buffers()[2] or b"", np.uint8)
    encoder.fitted[f"spelling_ends/{name}"] = ends
    encoder.fitted[f"spellings/{name}"] = characters[:size].copy()


def _load_texts(encoder: Encoder, name: str) -> pa.Array:
    offsets = np.concatenate([[0], encoder.fitted[f"spelling_ends/{name}"]])
    characters = encoder.fitted[f"spellings/{name}"]
    texts = pa.LargeStringArray.from_buffers(
        len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(characters)
    )
    texts.validate()
    return texts


def _collected_batches(older: Encoder | None, folders: Iterable[Path]) -> Iterator[pa.RecordBatch]:
    if older:
        for name in _features_with_raw_ids(older.config):
            vocabulary = older.fitted_of(name)["vocabulary"]
            if is_hashed(vocabulary).any():
                codes = vocabulary[is_hashed(vocabulary)]
                yield _record_batch(name, codes, _load_texts(older, name))
    for folder in folders:
        if (folder / _FILE).exists():
            with pa.OSFile(str(folder / _FILE)) as file:
                for message in pa.ipc.MessageReader.open_stream(file):
                    yield pa.ipc.read_record_batch(message, _SCHEMA)


def _record_batch(table: str, codes: np.ndarray, texts: pa.Array) -> pa.RecordBatch:
    return pa.record_batch([pa.repeat(table, len(codes)), codes, texts], _SCHEMA)
