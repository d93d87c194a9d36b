"""Parquet."""

from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet

from recpatch.data.data_file import DataFile
from recpatch.errors import UserError

_CHUNK_ROWS = 2**16


class ParquetFile(DataFile):
    def column_names(self) -> list[str]:
        with self._open() as file:
            return file.schema_arrow.names

    def read(self, columns: list[str]) -> Iterator[pa.RecordBatch]:
        with self._open() as file:
            yield from file.iter_batches(_CHUNK_ROWS, columns=columns, use_threads=False)

    @contextmanager
    def _open(self) -> Iterator[pyarrow.parquet.ParquetFile]:
        try:
            with pyarrow.parquet.ParquetFile(self.path) as file:
                yield file
        except (pa.ArrowInvalid, OSError) as error:
            raise UserError(f"{self.path}: not a whole Parquet file: {error}") from None
