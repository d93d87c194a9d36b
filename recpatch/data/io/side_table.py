"""Columns that are looked up by a key."""

from functools import cached_property, partial

import numpy as np
import pyarrow as pa

from recpatch.data.columns.ids import MISSING, id_codes
from recpatch.data.columns.validation import mask, raise_where
from recpatch.data.io.chunk import Chunk
from recpatch.errors import UserError


class SideTable:
    name: str
    key: str
    columns: list[str]
    rows: Chunk

    @staticmethod
    def of(name: str, key: str, table: pa.Table) -> "SideTable":
        side = SideTable()
        side.name, side.key, side.rows = name, key, Chunk.in_memory(name, table)
        side.columns = [column for column in table.column_names if column != key]
        return side

    def extend(self, chunk: Chunk) -> None:
        """A row whose key is not here gets missing values. Those that it has of its own stay."""
        codes, order = self.index
        wanted = chunk.read(self.key, id_codes)
        found = np.searchsorted(codes, wanted).clip(max=len(codes) - 1)
        absent = codes[found] != wanted
        chunk.matches[self.name] = len(absent) - int(absent.sum())
        rows, locate_key = pa.array(order[found], mask=absent), chunk.locators[self.key]

        def locate(row: int) -> str:
            if absent[row]:
                return f"{locate_key(row)}, whose {self.key} is not in {self.name}"
            return self.rows.locators[self.key](rows[row].as_py())

        for name in self.columns:
            joined = self.rows.columns[name].take(rows)
            if (own := chunk.columns.get(name)) is None:
                chunk.columns[name], chunk.locators[name] = joined, locate
            else:
                if pa.types.is_nested(own.type) and not pa.types.is_nested(joined.type):
                    own = chunk.read(name, partial(_like, joined))
                choice = np.arange(len(own)) + len(own) * mask(own.is_null(nan_is_null=True))
                chunk.columns[name] = concatenated([own, joined]).take(choice)

    @cached_property
    def index(self) -> tuple[np.ndarray, np.ndarray]:
        """The keys' codes in order, and the row of each."""
        try:
            codes = self.rows.read(self.key, id_codes)
        except UserError as error:  # No row of the main file is to blame, or to be skipped.
            raise UserError(str(error)) from None
        order = np.argsort(codes, kind="stable")
        order, locate = order[codes[order] != MISSING], self.rows.locators[self.key]
        if not len(order):
            raise UserError(f"{self.name}: the key {self.key!r} is always empty")
        for repeat in np.flatnonzero(np.diff(codes[order]) == 0)[:1]:
            first, second = int(order[repeat]), int(order[repeat + 1])
            raise UserError(
                f"{locate(second)}, column {self.key!r}: the join key "
                f"{self.rows.columns[self.key][second].as_py()!r} is already at {locate(first)}"
            )
        return codes[order], order


def _like(joined: pa.Array, own: pa.Array) -> pa.Array:
    raise_where(
        mask(own.is_valid()), own, "is a list, where the side table has a single value or text"
    )
    return pa.nulls(len(own), joined.type)


def concatenated(parts: list[pa.Array]) -> pa.Array:
    """Files may store one column in different types, all of which text can hold."""
    kinds = {part.type for part in parts} - {pa.null()} or {pa.null()}
    if len(kinds) > 1:
        kinds = {pa.list_(pa.string()) if any(map(pa.types.is_nested, kinds)) else pa.string()}
    (kind,) = kinds
    return pa.concat_arrays([part.cast(kind) for part in parts])
