"""Parquet."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from recpatch.data.columns.lists import is_list
from recpatch.data.io import base
from recpatch.data.io.base import Block, DataFile, FileSplit, plain
from recpatch.errors import UserError

_BLOCK_ROWS = 2**16


class ParquetFile(DataFile):
    def describe(self) -> str:
        return "Parquet"

    def stored_names(self) -> list[str]:
        return self._footer[0].names if self._footer[1] else []

    def type_of(self, name: str) -> pa.DataType:
        """As it is read. A partition's value is text."""
        (match,), schema = self.matches(name), self._footer[0]
        return (
            plain(pa.nulls(0, schema.field(match).type)).type
            if match in schema.names
            else pa.string()
        )

    def list_columns(self) -> list[str]:
        return [field.name for field in self._footer[0] if is_list(field.type)]

    def pieces(self) -> list[FileSplit]:
        """Runs of row groups."""
        groups = len(self._footer[2])
        step = max(1, groups * base.PIECE_BYTES // self.found.size)
        return [(first, min(first + step, groups)) for first in range(0, groups, step)]

    def read_stored(self, names: dict[str, str], piece: FileSplit) -> Iterator[Block]:
        first, last = piece or (0, len(self._footer[2]))
        start, stored = sum(self._footer[2][:first]), list(set(names.values()))
        with self._open() as file:
            for batch in file.iter_batches(
                _BLOCK_ROWS, range(first, last), stored, use_threads=False
            ):
                yield Block(
                    {name: plain(batch[match]) for name, match in names.items()},
                    partial(self._locate, start),
                )
                start += len(batch)

    def _locate(self, start: int, row: int) -> str:
        return f"{self.name}, row {start + row + 1}"

    @cached_property
    def _footer(self) -> tuple[pa.Schema, int, list[int]]:
        """The schema, the number of rows, and that of each row group."""
        with self._open() as file:
            sizes = [file.metadata.row_group(n).num_rows for n in range(file.num_row_groups)]
            return file.schema_arrow, sum(sizes), sizes

    @contextmanager
    def _open(self) -> Iterator[Any]:
        try:
            with self.found.open() as raw:
                yield pyarrow.parquet.ParquetFile(raw, buffer_size=2**20)
        except (pa.ArrowException, OSError) as error:
            raise UserError(f"{self.name}: not a whole Parquet file: {error}") from None
