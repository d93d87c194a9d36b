"""Join a side table's columns to rows, by a key."""

from functools import cached_property, partial

import numpy as np
import pyarrow as pa

from recpatch.data.columns.ids import MISSING, id_codes
from recpatch.data.columns.validation import mask, raise_where
from recpatch.data.io.chunk import Chunk
from recpatch.errors import UserError


class SideTable:
    """A table in memory that has one row for each value of its key."""

    name: str
    key: str
    # The columns that a join adds. The key is not among them.
    columns: list[str]
    rows: Chunk

    @staticmethod
    def of(name: str, key: str, table: pa.Table) -> "SideTable":
        """Wrap an Arrow table. `name` is for messages."""
        side_table = SideTable()
        side_table.name = name
        side_table.key = key
        side_table.columns = [column for column in table.column_names if column != key]
        side_table.rows = Chunk.in_memory(name, table)
        return side_table

    @property
    def keys(self) -> pa.Array:
        _ = self.index  # Raises for a key that is bad, or repeats.
        return self.rows.read(self.key, lambda column: column)

    def extend(self, chunk: Chunk) -> None:
        """Left-join this table's columns to `chunk`, in place.

        A row whose key is not in the table gets missing values. If the chunk has one of the
        columns already, only that column's missing values are filled.
        """
        sorted_codes, table_rows = self.index
        codes = chunk.read(self.key, id_codes)
        positions = np.searchsorted(sorted_codes, codes).clip(max=len(sorted_codes) - 1)
        is_unmatched = sorted_codes[positions] != codes
        chunk.matches[self.name] = len(codes) - int(is_unmatched.sum())
        matched_rows = pa.array(table_rows[positions], mask=is_unmatched)
        locate_in_chunk = chunk.locators[self.key]

        def locate(row: int) -> str:
            if is_unmatched[row]:
                return f"{locate_in_chunk(row)}, whose {self.key} is not in {self.name}"
            return self.rows.locators[self.key](matched_rows[row].as_py())

        for name in self.columns:
            joined = self.rows.columns[name].take(matched_rows)
            if name in chunk.columns:
                chunk.columns[name] = _fill_missing(chunk, name, joined)
            else:
                chunk.columns[name] = joined
                chunk.locators[name] = locate

    @cached_property
    def index(self) -> tuple[np.ndarray, np.ndarray]:
        """The keys' id codes in ascending order, and the row of each. No key may repeat."""
        try:
            codes = self.rows.read(self.key, id_codes)
        except UserError as error:
            # BadRows would make the caller blame, or skip, rows of the main file.
            raise UserError(str(error)) from None
        rows = np.argsort(codes, kind="stable")
        rows = rows[codes[rows] != MISSING]
        if not len(rows):
            raise UserError(f"{self.name}: the key {self.key!r} is always empty")
        sorted_codes = codes[rows]
        repeats = np.flatnonzero(np.diff(sorted_codes) == 0)
        if len(repeats):
            raise self._repeated_key_error(int(rows[repeats[0]]), int(rows[repeats[0] + 1]))
        return sorted_codes, rows

    def _repeated_key_error(self, first_row: int, second_row: int) -> UserError:
        locate = self.rows.locators[self.key]
        value = self.rows.columns[self.key][second_row].as_py()
        return UserError(
            f"{locate(second_row)}, column {self.key!r}: "
            f"the join key {value!r} is already at {locate(first_row)}"
        )


def concatenated(parts: list[pa.Array]) -> pa.Array:
    """Concatenate the parts of a column. If their types differ, they all become text."""
    types = {part.type for part in parts} - {pa.null()}
    if not types:
        common_type = pa.null()
    elif len(types) == 1:
        (common_type,) = types
    elif any(map(pa.types.is_nested, types)):
        common_type = pa.list_(pa.string())
    else:
        common_type = pa.string()
    return pa.concat_arrays([part.cast(common_type) for part in parts])


def _fill_missing(chunk: Chunk, name: str, joined: pa.Array) -> pa.Array:
    """Return the chunk's column, with the joined values in place of its missing ones."""
    existing = chunk.columns[name]
    if pa.types.is_nested(existing.type) and not pa.types.is_nested(joined.type):
        existing = chunk.read(name, partial(_null_lists_as, joined.type))
    is_missing = mask(existing.is_null(nan_is_null=True))
    rows = np.arange(len(existing))
    return concatenated([existing, joined]).take(np.where(is_missing, rows + len(existing), rows))


def _null_lists_as(dtype: pa.DataType, lists: pa.Array) -> pa.Array:
    """Convert a column of lists to a type of single values, which works only if all are null."""
    problem = "is a list, where the side table has a single value or text"
    raise_where(mask(lists.is_valid()), lists, problem)
    return pa.nulls(len(lists), dtype)
