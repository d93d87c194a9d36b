"""A file with one row for each id, held in memory: a side table, or pretrained vectors."""

from functools import cached_property

import numpy as np
import pyarrow as pa

from recpatch.config.data import Join
from recpatch.config.features import Pretrained
from recpatch.config.files import find_files
from recpatch.config.schema import Config
from recpatch.config.section import KeyPath
from recpatch.data.ids import MISSING, id_codes
from recpatch.data.reading.chunk import Chunk
from recpatch.data.reading.data_file import Wanted
from recpatch.data.reading.opening import open_file, require_columns
from recpatch.errors import UserError


class KeyedTable:
    def __init__(
        self, config: Config, options: Join | Pretrained, path: KeyPath, wanted: Wanted
    ) -> None:
        self._config, self._path, self.key = config, path, options.key
        self.found = find_files(config.data.root, options.path)
        opened = (open_file(found, options, wanted) for found in self.found)
        self.files = [file for file in opened if file.column_names()]
        if not self.files:
            raise UserError(f"{self.found[0].name} is empty")
        self.name = self.files[0].name
        require_columns(config, self.files[0], {self.key: (*path, "key")})
        # What is to be read beside the key. It may be changed up to the first use.
        self.columns = [n for n in wanted.names if n != self.key and self.files[0].matches(n)]

    def extend(self, chunk: Chunk) -> None:
        """A row whose key is not here gets missing values."""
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
            chunk.columns[name], chunk.locators[name] = self.rows.columns[name].take(rows), locate

    @cached_property
    def rows(self) -> Chunk:
        names = [self.key, *self.columns]
        for file in self.files:
            require_columns(self._config, file, dict.fromkeys(names, self._path))
        blocks = [block for file in self.files for block in file.read(names)]
        for describe in (describe for block in blocks for describe in block.bad_rows):
            raise UserError(describe())
        ends = np.cumsum([0, *map(len, blocks)])
        if not ends[-1]:
            raise UserError(f"{self.name} has no rows")

        def locate(row: int) -> str:
            index = int(np.searchsorted(ends, row, side="right")) - 1
            return blocks[index].locate(row - int(ends[index]))

        columns = {name: _concatenated([block.columns[name] for block in blocks]) for name in names}
        return Chunk(columns, dict.fromkeys(names, locate))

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


def _concatenated(parts: list[pa.Array]) -> pa.Array:
    """Files may store one column in different types, all of which text can hold."""
    kinds = {part.type for part in parts} - {pa.null()} or {pa.null()}
    if len(kinds) > 1:
        kinds = {pa.list_(pa.string()) if any(map(pa.types.is_nested, kinds)) else pa.string()}
    (kind,) = kinds
    return pa.concat_arrays([part.cast(kind) for part in parts])
