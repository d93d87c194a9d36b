"""Raw columns that training never saw, as a trained model takes them.

A row's result depends on that row alone, so prediction and the bundle agree at any batch size.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recpatch.config.schema.features import HistoryFeature
from recpatch.data.columns.ids import MISSING, id_codes
from recpatch.data.columns.lists import read_lists
from recpatch.data.columns.times import read_times
from recpatch.data.columns.validation import is_text, mask
from recpatch.data.features.encoder import Encoder
from recpatch.data.features.parsing import no_labels, parse_features, parse_labels
from recpatch.data.features.serving_context import Histories
from recpatch.data.io.chunk import Chunk
from recpatch.data.io.csv_file import MISSING_WORDS
from recpatch.data.io.side_table import SideTable
from recpatch.data.io.source import columns_used
from recpatch.data.rows import Bags, Rows


class InferenceEncoder:
    def __init__(
        self, encoder: Encoder, sides: list[SideTable], histories: Histories | None, labelled: bool
    ) -> None:
        config = encoder.config
        self._encoder, self._sides, self._histories = encoder, sides, histories
        self._labelled, self._missing_words = labelled, encoder.missing_words
        sections = (
            {("features",), ("tasks",), ("data", "sample_weight")} if labelled else {("features",)}
        )
        uses = [(c, key) for c, key, _ in columns_used(config) if c and {key[:1], key} & sections]
        self._parsed = list(dict.fromkeys(column for column, _ in uses))
        # To find items takes no item.
        task = None if labelled else config.retrieval
        self.unused_features = unused = (
            {task.item, *getattr(config.model, "item_features", ())} if task else set()
        )
        self._needed = list(dict.fromkeys(column for column, key in uses if key[1] not in unused))
        self._history_features = {
            name: f for name, f in config.sequence_features.items() if isinstance(f, HistoryFeature)
        }

    @property
    def known_columns(self) -> list[str]:
        """All that mean something to the run, labels too."""
        used = (column for column, _, _ in columns_used(self._encoder.config) if column)
        return [*used, *(side.key for side in self._sides), *self._history_features]

    def columns(self, has: Callable[[str], bool]) -> tuple[list[str], list[str]]:
        """Those to read of an input that `has` some, and those that it must also have."""
        read: dict[str, None] = {}
        lacking: dict[str, None] = {}

        def ask(column: str, is_needed: bool) -> None:
            side = next((side for side in self._sides if column in side.columns), None)
            if has(column):
                read[column] = None
            if side:
                ask(side.key, is_needed and not has(column))
            elif is_needed and not has(column):
                lacking[column] = None

        for column in self._needed:
            ask(column, True)
        if self._histories and (history := self._encoder.config.data.history):
            ask(history.user, not all(map(has, self._history_features)))
            for column in filter(None, [history.time, *self._history_features]):
                ask(column, False)
        return list(read), list(lacking)

    def missing_words(self, column: str, is_csv: bool = False) -> frozenset[str]:
        """Training's choice holds, so that no row's meaning is guessed from its neighbours."""
        usual = MISSING_WORDS if is_csv or column in self._history_features else ()
        return frozenset(["", *self._missing_words.get(column, usual)])

    def encode(self, chunk: Chunk, is_csv: bool = False) -> Rows:
        """Raises BadRows. `chunk` is left as it is."""
        columns = {n: nulled(c, self.missing_words(n, is_csv)) for n, c in chunk.columns.items()}
        return self.encode_clean(Chunk(columns, chunk.locators))

    def encode_clean(self, chunk: Chunk) -> Rows:
        """Its missing values are nulls already."""
        return self._encode(chunk, self._labelled)

    def filler(self) -> Rows:
        """One row in which everything is missing."""
        return self._encode(Chunk.in_memory("", pa.table({self._parsed[0]: pa.nulls(1)})), False)

    def _encode(self, chunk: Chunk, labelled: bool) -> Rows:
        config, count = self._encoder.config, len(chunk)
        chunk = Chunk(dict(chunk.columns), dict(chunk.locators))
        for side in (side for side in self._sides if side.key in chunk.columns):
            side.extend(chunk)
        for column in (column for column in self._parsed if column not in chunk.columns):
            chunk.columns[column] = pa.nulls(count)
        rows = parse_features(config, chunk)
        rows.matrices.update(parse_labels(config, chunk) if labelled else no_labels(config, count))
        rows = self._encoder.encode(rows)
        return self._with_histories(rows, chunk, self._histories) if self._histories else rows

    def _with_histories(self, rows: Rows, chunk: Chunk, histories: Histories) -> Rows:
        data, count = self._encoder.config.data, len(chunk)
        assert data.history is not None
        times, spans = np.full(count, np.nan), np.zeros((count, 2), np.int64)
        if data.history.time in chunk.columns:
            times = chunk.read(data.history.time, partial(read_times, day_first=data.day_first))
        if data.history.user in chunk.columns:
            spans = histories.spans(chunk.read(data.history.user, id_codes), times)
        for name, feature in self._history_features.items():
            if name in chunk.columns:
                lengths, codes = chunk.read(
                    name, partial(read_lists, separator="|", convert=id_codes)
                )
                given = Bags.from_lengths(lengths, self._known(feature.of, codes))
                stored = Bags.between(histories.timelines[feature.of], *spans.T)
                rows.bags[name] = given.or_else(stored, mask(chunk.columns[name].is_null()))
        return replace(
            rows, matrices={**rows.matrices, "spans": spans}, timelines=histories.timelines
        )

    def _known(self, feature: str, codes: np.ndarray) -> np.ndarray:
        rows, config = self._encoder.look_up(feature, codes), self._encoder.config
        if size := getattr(config.id_features[config.table_of(feature)], "size", None):
            return np.where((rows >= 0) & (rows < size), rows, MISSING)
        return rows


def nulled(column: pa.Array, words: frozenset[str]) -> pa.Array:
    column = column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
    if not is_text(column):
        return column
    is_missing = pc.is_in(pc.utf8_trim_whitespace(column), pa.array(words, column.type))
    return pc.if_else(is_missing, None, column)
