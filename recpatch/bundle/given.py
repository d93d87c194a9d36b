"""What a caller hands to `predict`, as Arrow columns."""

from collections.abc import Callable, Mapping, Sequence
from difflib import get_close_matches
from typing import Any

import numpy as np
import pyarrow as pa

from recpatch.data.new_rows import NewRows
from recpatch.data.reading.chunk import Chunk
from recpatch.data.reading.data_file import folded, plain
from recpatch.errors import UserError, suggest

_NAME = "the table"


def as_chunk(table: Any, new_rows: NewRows) -> Chunk:
    """With the columns that the model reads; the others may hold anything."""
    if isinstance(table, Sequence) and all(isinstance(row, Mapping) for row in table):
        return _chunk(_of_dicts(table, new_rows))
    if isinstance(table, pa.Table | pa.RecordBatch):
        names = table.schema.names
    elif isinstance(table, Mapping) or hasattr(table, "columns"):
        names = list(table.keys() if isinstance(table, Mapping) else table.columns)
    else:
        kinds = "an Arrow table, a pandas DataFrame, a list of dicts or a dict of lists"
        raise UserError(f"predict takes {kinds}, not {type(table).__name__}")
    find = _finder(names)
    read, lacking = new_rows.columns(lambda column: find(column) is not None)
    for column in lacking:
        raise UserError(f"{_NAME} has no column {column!r}; {suggest(column, map(str, names))}")
    return _chunk({column: _as_array(column, table[find(column)]) for column in read})


def _of_dicts(rows: Sequence[Mapping[Any, Any]], new_rows: NewRows) -> dict[str, pa.Array]:
    """A key that is left out is a missing value, as in JSON, unless it looks misspelt."""
    names = list({name: None for row in rows for name in row})
    find = _finder(names)
    read, lacking = new_rows.columns(lambda column: find(column) is not None)
    known = set(map(find, new_rows.known_columns)) if lacking else set(names)
    unread = [str(name) for name in names if name not in known]
    for column in lacking:
        if (unread and unread == names) or get_close_matches(column, unread, cutoff=0.85):
            raise UserError(f"no row has the key {column!r}; {suggest(column, unread)}")
    columns = {c: _as_array(c, [row.get(find(c)) for row in rows]) for c in read}
    return columns | {column: pa.nulls(len(rows)) for column in lacking}


def _finder(names: list[Any]) -> Callable[[str], Any]:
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


def _as_array(name: str, values: Any) -> pa.Array:
    if isinstance(values, pa.ChunkedArray):
        return plain(values.chunk(0) if values.num_chunks == 1 else values.combine_chunks())
    if isinstance(values, str | bytes) or not hasattr(values, "__len__"):
        raise UserError(f"column {name!r} is a single value; for one row, pass [{{...}}]")
    try:
        array = pa.array(values, from_pandas=True)
    except (
        pa.ArrowException,
        OverflowError,
        TypeError,
    ):  # Mixed types, all of which text can hold.
        texts = list(map(_as_text, values))
        if any(isinstance(text, list) for text in texts):
            texts = [[text] if isinstance(text, str) else text for text in texts]
        array = pa.array(texts)
    return plain(array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array)


def _as_text(value: Any, is_outermost: bool = True) -> Any:
    if is_outermost and isinstance(value, list | tuple | np.ndarray):
        return [_as_text(item, False) for item in value]
    is_missing = (
        value is None or str(value) == "<NA>" or (isinstance(value, float) and value != value)
    )
    return None if is_missing else str(value)


def _chunk(columns: dict[str, pa.Array]) -> Chunk:
    if len(set(map(len, columns.values()))) > 1:
        raise UserError(f"the columns of {_NAME} differ in length")
    return Chunk(columns, dict.fromkeys(columns, lambda row: f"{_NAME}, row {row + 1}"))
