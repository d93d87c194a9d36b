"""A file with one row for each id, held in memory: a side table, or pretrained vectors."""

from functools import cached_property

import numpy as np

from recpatch.config.schema.base import KeyPath
from recpatch.config.schema.data import Join
from recpatch.config.schema.features import Pretrained
from recpatch.config.schema.root import Config
from recpatch.data.io.base import ColumnRequest
from recpatch.data.io.chunk import Chunk
from recpatch.data.io.detect_format import open_file, require_columns
from recpatch.data.io.side_table import SideTable, concatenated
from recpatch.errors import UserError
from recpatch.utils.filesystem import find_files


class SideTableFile(SideTable):
    def __init__(
        self, config: Config, options: Join | Pretrained, path: KeyPath, wanted: ColumnRequest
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

    @cached_property
    def rows(self) -> Chunk:  # type: ignore[override]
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

        columns = {name: concatenated([block.columns[name] for block in blocks]) for name in names}
        return Chunk(columns, dict.fromkeys(names, locate))
