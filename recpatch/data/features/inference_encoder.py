"""Encode raw rows that training never saw, for `predict`, `eval` and bundles.

A row's result depends on that row alone, so all of them agree at any batch size.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recpatch.data.columns.ids import MISSING, id_codes
from recpatch.data.columns.lists import read_lists
from recpatch.data.columns.missing import MISSING_WORDS
from recpatch.data.columns.times import read_times
from recpatch.data.columns.validation import is_text, mask
from recpatch.data.features.encoder import Encoder
from recpatch.data.features.parsing import RowParser, blank_labels
from recpatch.data.features.serving_context import Histories
from recpatch.data.io.chunk import Chunk
from recpatch.data.io.side_table import SideTable
from recpatch.data.io.source import column_uses
from recpatch.data.rows import Bags, Rows


class InferenceEncoder:
    def __init__(
        self,
        encoder: Encoder,
        side_tables: Sequence[SideTable],
        histories: Histories | None,
        labelled: bool,
    ) -> None:
        """`labelled` rows are for evaluation, and so must have their labels or their item."""
        config = encoder.config
        self._config = config
        self._encoder = encoder
        self._parser = RowParser(config.model_copy(update={"tasks": config.tasks | encoder.tasks}))
        self._side_tables = side_tables
        self._histories = histories
        self._history_features = config.history_features
        self._labelled = labelled
        self._missing_words = encoder.missing_words
        # Finding the best items takes no item.
        self.unused_features = set() if labelled else config.item_features

        self._parsed_columns: list[str] = []
        self._needed_columns: list[str] = []
        for column, key, _ in column_uses(config):
            is_for_evaluation = key[0] == "tasks" or key == ("data", "sample_weight")
            if key[0] == "features":
                self._parsed_columns.append(column)
                if key[1] not in self.unused_features:
                    self._needed_columns.append(column)
            elif key[0] == "model" or (labelled and is_for_evaluation):
                self._parsed_columns.append(column)
                self._needed_columns.append(column)

    @property
    def known_columns(self) -> list[str]:
        """All columns that mean something to the run, labels included."""
        used = [column for column, _, _ in column_uses(self._config)]
        return [*used, *(side.key for side in self._side_tables), *self._history_features]

    @property
    def required_columns(self) -> list[str]:
        """The fewest columns that an input can have."""
        _, lacking = self.columns(has=lambda column: False)
        return lacking

    def columns(self, has: Callable[[str], bool]) -> tuple[list[str], list[str]]:
        """Return the columns to read from an input, and the required ones that it lacks.

        `has` says whether the input has a column. For a joined column, its key will do.
        """
        to_read: dict[str, None] = {}
        lacking: dict[str, None] = {}

        def request(column: str, is_required: bool) -> None:
            side = next((side for side in self._side_tables if column in side.columns), None)
            if has(column):
                to_read[column] = None
            if side:
                request(side.key, is_required and not has(column))
            elif is_required and not has(column):
                lacking[column] = None

        for column in self._needed_columns:
            request(column, True)
        history = self._config.data.history
        if self._histories and history:
            request(history.user, is_required=not all(map(has, self._history_features)))
            for column in filter(None, [history.time, *self._history_features]):
                request(column, False)
        return list(to_read), list(lacking)

    def missing_words(self, column: str, is_csv: bool = False) -> frozenset[str]:
        """Training's choice holds, so that no row's meaning is guessed from its neighbours."""
        default = MISSING_WORDS if is_csv or column in self._history_features else ()
        return frozenset(["", *self._missing_words.get(column, default)])

    def encode(self, chunk: Chunk, is_csv: bool = False) -> Rows:
        """Encode rows as a file has them, without changing `chunk`. Raises `BadRows`."""
        columns = {
            name: nulled(column, self.missing_words(name, is_csv))
            for name, column in chunk.columns.items()
        }
        return self.encode_clean(Chunk(columns, chunk.locators))

    def encode_clean(self, chunk: Chunk) -> Rows:
        """Like `encode`, for rows whose missing values are nulls already."""
        return self._encode(chunk, self._labelled)

    def filler_row(self) -> Rows:
        """Return one row in which everything is missing."""
        table = pa.table({self._parsed_columns[0]: pa.nulls(1)})
        row = self._encode(Chunk.in_memory("", table), labelled=False)
        if "raw" in row.matrices:
            row.matrices["raw"][:] = 0  # A model whose data lacks no id may use it as an index.
        return row

    def _encode(self, chunk: Chunk, labelled: bool) -> Rows:
        chunk = chunk.copy()
        count = len(chunk)
        for side in self._side_tables:
            if side.key in chunk.columns:
                side.extend(chunk)
        for column in self._parsed_columns:
            if column not in chunk.columns:
                chunk.columns[column] = pa.nulls(count)
        rows = self._parser.parse_features(chunk)
        labels = self._parser.parse_labels(chunk) if labelled else blank_labels(self._config, count)
        rows.matrices.update(labels)
        rows = self._encoder.encode(rows)
        return self._with_histories(rows, chunk, self._histories) if self._histories else rows

    def _with_histories(self, rows: Rows, chunk: Chunk, histories: Histories) -> Rows:
        """A row may bring its own history, in a column with that feature's name."""
        spans = self._history_spans(chunk, histories)
        read_history = partial(read_lists, separator="|", convert=id_codes)
        for name, feature in self._history_features.items():
            if name in chunk.columns:
                lengths, codes = chunk.read(name, read_history)
                given = Bags.from_lengths(lengths, self._table_rows(feature.of, codes))
                stored = Bags.from_spans(histories.timelines[feature.of], *spans.T)
                rows.bags[name] = given.replace_rows(mask(chunk.columns[name].is_null()), stored)
        matrices = {**rows.matrices, "spans": spans}
        return replace(rows, matrices=matrices, timelines=histories.timelines)

    def _history_spans(self, chunk: Chunk, histories: Histories) -> np.ndarray:
        data = self._config.data
        assert data.history is not None
        times = np.full(len(chunk), np.nan)
        if data.history.time in chunk.columns:
            times = chunk.read(data.history.time, partial(read_times, day_first=data.day_first))
        if data.history.user not in chunk.columns:
            return np.zeros((len(chunk), 2), np.int64)
        return histories.spans(chunk.read(data.history.user, id_codes), times)

    def _table_rows(self, feature: str, codes: np.ndarray) -> np.ndarray:
        """An id outside the table is unknown here, where training would have refused it."""
        rows = self._encoder.look_up(feature, codes)
        if self._config.table_owner(feature).lookup == "zch":
            return rows
        return np.where((rows >= 0) & (rows < self._encoder.table_rows(feature)), rows, MISSING)


def nulled(column: pa.Array, words: frozenset[str]) -> pa.Array:
    """Replace the words that stand for a missing value with nulls."""
    column = column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
    if not is_text(column):
        return column
    is_missing = pc.is_in(pc.utf8_trim_whitespace(column), pa.array(words, column.type))
    return pc.if_else(is_missing, None, column)
