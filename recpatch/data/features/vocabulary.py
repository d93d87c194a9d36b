"""The text of the ids in a vocabulary, whose codes are only hashes."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recpatch.data.columns.ids import as_text, is_hashed
from recpatch.data.features.encoder import Encoder

_FILE = "spellings.bin"
_SCHEMA = pa.schema({"table": pa.string(), "code": pa.int64(), "text": pa.large_string()})


class RawIdCollector:
    """Collects, while one piece of a file is parsed, how it spells each id that is text."""

    def __init__(self) -> None:
        self._batches: list[pa.RecordBatch] = []

    def note(self, table: str, codes: np.ndarray, column: pa.Array) -> None:
        (rows,) = np.nonzero(is_hashed(codes))
        if len(rows):
            distinct, first = np.unique(codes[rows], return_index=True)
            self._batches.append(_batch(table, distinct, spelled(column.take(rows[first]))))

    def flush(self, folder: Path) -> None:
        with open(folder / _FILE, "ab") as file:
            file.writelines(batch.serialize() for batch in self._batches)
        self._batches = []


def spelled(column: pa.Array) -> pa.Array:
    return pc.utf8_trim_whitespace(as_text(column)).cast(pa.large_string())


def fit_spellings(encoder: Encoder, parts: Iterable[Path], older: Encoder | None) -> None:
    """Keeps the first of each id. Hashed codes are the highest, so they end each vocabulary."""
    features = encoder.config.id_features
    names = [n for n, f in features.items() if f.has_vocabulary and not getattr(f, "cross", None)]
    lacking = {name: is_hashed(encoder.fitted[f"vocabulary/{name}"]) for name in names}
    found: dict[str, list[pa.RecordBatch]] = {name: [] for name in names}
    for batch in _all_batches(older, parts):
        if (name := batch["table"][0].as_py()) in found:
            rows = encoder.look_up(name, batch["code"].to_numpy())
            (known,) = np.nonzero(rows >= 0)
            found[name].append(batch.take(known[lacking[name][rows[known]]]))
            lacking[name][rows[known]] = False
    for name, batches in found.items():
        table, vocabulary = (
            pa.Table.from_batches(batches, _SCHEMA),
            encoder.fitted[f"vocabulary/{name}"],
        )
        where = pc.index_in(
            pa.array(vocabulary[is_hashed(vocabulary)]), table["code"].combine_chunks()
        )
        texts = table["text"].combine_chunks().take(where).fill_null("")
        ends = np.cumsum(pc.binary_length(texts).to_numpy(), dtype=np.int64)
        encoder.fitted[f"spelling_ends/{name}"] = ends
        data = texts.buffers()[2] or b""
        encoder.fitted[f"spellings/{name}"] = np.frombuffer(data, np.uint8)[
            : ends[-1:].sum()
        ].copy()


def raw_ids(encoder: Encoder, feature: str) -> pa.Array:
    """One for each row of a table: whole numbers, unless any is text. Else the rows' numbers."""
    name = encoder.config.table_of(feature)
    if (vocabulary := encoder.fitted.get(f"vocabulary/{name}")) is None:
        return pa.array(np.arange(encoder.table_rows(name)))
    return spelled_ids(vocabulary, _texts(encoder, name))


def spelled_ids(codes: np.ndarray, texts: pa.Array) -> pa.Array:
    """`codes` are in order, and `texts` are those of the hashed ones."""
    numbers = pa.array(codes[~is_hashed(codes)])
    return pa.concat_arrays([numbers.cast(texts.type), texts]) if len(texts) else numbers


def _texts(encoder: Encoder, name: str) -> pa.Array:
    offsets = np.concatenate([[0], encoder.fitted[f"spelling_ends/{name}"]])
    buffers = map(pa.py_buffer, (offsets, encoder.fitted[f"spellings/{name}"]))
    texts = pa.LargeStringArray.from_buffers(len(offsets) - 1, *buffers)
    texts.validate()
    return texts


def _all_batches(older: Encoder | None, parts: Iterable[Path]) -> Iterator[pa.RecordBatch]:
    for key, vocabulary in older.fitted.items() if older else ():
        kind, _, name = key.partition("/")
        if older and kind == "vocabulary" and len(older.fitted.get(f"spelling_ends/{name}", ())):
            yield _batch(name, vocabulary[is_hashed(vocabulary)], _texts(older, name))
    for path in (part / _FILE for part in parts if (part / _FILE).exists()):
        with pa.OSFile(str(path)) as file:
            for message in pa.ipc.MessageReader.open_stream(file):
                yield pa.ipc.read_record_batch(message, _SCHEMA)


def _batch(table: str, codes: np.ndarray, texts: pa.Array) -> pa.RecordBatch:
    return pa.record_batch([pa.repeat(table, len(codes)), codes, texts], _SCHEMA)
