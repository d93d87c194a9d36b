"""What a caller hands to `predict`, as Arrow columns."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from difflib import get_close_matches
from functools import lru_cache
from itertools import accumulate
from typing import Any

import pyarrow as pa

from recpatch.config.schema.root import Config
from recpatch.data.columns.validation import is_text
from recpatch.data.features.inference_encoder import InferenceEncoder, nulled
from recpatch.data.io.base import folded, plain
from recpatch.data.io.chunk import Chunk
from recpatch.data.io.csv_dialect import with_plain_numbers
from recpatch.data.io.source import wanted_columns
from recpatch.errors import UserError, suggest

_NAME = "the table"
_ARROW_TYPES = {str: pa.string(), int: pa.int64(), float: pa.float64()}


class InputConverter:
    def __init__(self, config: Config, new_rows: InferenceEncoder) -> None:
        self._new_rows, self._decimal = new_rows, config.data.format.decimal
        self._numeric = wanted_columns(config).numeric if self._decimal else frozenset()
        self._words = {column: new_rows.missing_words(column) for column in new_rows.known_columns}
        # Requests mostly have the same keys.
        self._choose = lru_cache(maxsize=64)(self._choose_columns)

    def as_chunk(self, table: Any) -> Chunk:
        """With the columns that the model reads, and nulls for what is missing."""
        if isinstance(table, Sequence) and all(isinstance(row, Mapping) for row in table):
            found, lacking = self._choose(
                tuple({name: None for row in table for name in row}), True
            )
            given = {column: [row.get(name) for row in table] for column, name in found.items()}
            given |= dict.fromkeys(lacking, pa.nulls(len(table)))
        else:
            found, _ = self._choose(_column_names(table), False)
            given = {column: table[name] for column, name in found.items()}
        columns = {column: self._as_array(column, values) for column, values in given.items()}
        if len(set(map(len, columns.values()))) > 1:
            raise UserError(f"the columns of {_NAME} differ in length")
        return Chunk(columns, dict.fromkeys(columns, lambda row: f"{_NAME}, row {row + 1}"))

    def _choose_columns(
        self, names: tuple[Any, ...], are_keys: bool
    ) -> tuple[dict[str, Any], list[str]]:
        """The input's name for each column to read, and the columns that it lacks."""
        find = _finder(names)
        read, lacking = self._new_rows.columns(lambda column: find(column) is not None)
        known = set(map(find, self._words)) if lacking else set(names)
        unknown = [str(name) for name in names if name not in known]
        for column in lacking:
            if not are_keys:
                raise UserError(
                    f"{_NAME} has no column {column!r}; {suggest(column, map(str, names))}"
                )
            # A key that is left out is a missing value, as in JSON, unless it looks misspelt.
            if (unknown and not known - {None}) or get_close_matches(column, unknown, cutoff=0.7):
                raise UserError(f"no row has the key {column!r}; {suggest(column, unknown)}")
        if lacking and unknown:
            warnings.warn(
                f"no row has {lacking}, and the model does not read {unknown}", stacklevel=5
            )
        return {column: find(column) for column in read}, lacking

    def _as_array(self, column: str, values: Any) -> pa.Array:
        if isinstance(values, str | bytes | Mapping) or not hasattr(values, "__len__"):
            raise UserError(f"column {column!r} is no list of values; for one row, pass [{{...}}]")
        if isinstance(values, list | tuple) or str(getattr(values, "dtype", "")) == "object":
            array = _of_objects(column, values, self._words[column])
        else:
            if not isinstance(values, pa.Array | pa.ChunkedArray):
                values = pa.array(
                    values.numpy() if hasattr(values, "numpy") else values, from_pandas=True
                )
            array = values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
            array = nulled(plain(array), self._words[column])
        if column in self._numeric and is_text(array):
            return with_plain_numbers(array, self._decimal)
        return array


def _column_names(table: Any) -> tuple[Any, ...]:
    if isinstance(table, pa.Table | pa.RecordBatch):
        return tuple(table.schema.names)
    if isinstance(table, Mapping) or hasattr(table, "columns"):
        return tuple(table if isinstance(table, Mapping) else table.columns)
    kinds = "an Arrow table, a pandas DataFrame, a list of dicts or a dict of lists"
    raise UserError(f"predict takes {kinds}, not {type(table).__name__}")


def _finder(names: Sequence[Any]) -> Callable[[str], Any]:
    """As in files, another letter case will do unless the exact one is there."""
    alike: dict[str, list[Any]] = {}
    for name in names:
        alike.setdefault(folded(str(name)), []).append(name)

    def find(column: str) -> Any:
        matches = alike.get(folded(column), [None])
        matches = [name for name in matches if name == column] or matches
        if len(matches) > 1:
            raise UserError(f"{_NAME} has more than one column {column!r}")
        return matches[0]

    return find


def _of_objects(column: str, objects: Any, missing_words: frozenset[str]) -> pa.Array:
    """Arrow would bend each value to the first one's type or time zone. Text holds them all."""
    values = [_plain_value(value, missing_words) for value in objects]
    kinds = set(map(type, values)) - {type(None)}
    if list in kinds:
        if len(kinds) > 1:
            raise UserError(
                f"column {column!r} has lists in some rows, and single values in others"
            )
        flat = _of_objects(column, [item for items in values for item in items or ()], frozenset())
        offsets = [0, *accumulate(len(items or ()) for items in values)]
        return pa.ListArray.from_arrays(offsets, flat, mask=pa.array([v is None for v in values]))
    if not kinds:
        return pa.nulls(len(values))
    if len(kinds) == 1:
        with suppress(OverflowError, pa.ArrowInvalid):
            return pa.array(values, _ARROW_TYPES.get(*kinds), from_pandas=False)
    return pa.array([None if value is None else str(value) for value in values], pa.string())


def _plain_value(value: Any, missing_words: frozenset[str]) -> Any:
    if isinstance(value, str):
        return None if value.strip() in missing_words else str(value)
    if value is None or type(value) is int:
        return value
    if str(value) in ("nan", "NaT", "<NA>"):
        return None
    if isinstance(value, datetime) or type(value).__name__ == "datetime64":
        return str(value)
    value = value.tolist() if hasattr(value, "tolist") else value  # NumPy's and torch's.
    return list(value) if isinstance(value, tuple) else value
