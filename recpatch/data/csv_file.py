"""Delimited text with a header. Every column is read as text, so no type is ever guessed."""

import csv
from collections.abc import Iterator
from itertools import islice

import pyarrow as pa
import pyarrow.csv

from recpatch.data.data_file import DataFile
from recpatch.errors import UserError

_BLOCK_BYTES = 2**23


class CsvFile(DataFile):
    def column_names(self) -> list[str]:
        return next((fields for _, fields in self._records()), [])

    def read(self, columns: list[str]) -> Iterator[pa.RecordBatch]:
        try:
            yield from pyarrow.csv.open_csv(
                self.path,
                pyarrow.csv.ReadOptions(block_size=_BLOCK_BYTES, use_threads=False),
                pyarrow.csv.ParseOptions(delimiter=self._separator, newlines_in_values=True),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(columns, pa.string()),
                    include_columns=columns,
                    null_values=[""],
                    strings_can_be_null=True,
                ),
            )
        except pa.ArrowInvalid as error:
            raise UserError(self._find_ragged_row() or f"{self.path}: {error}") from None

    def locate(self, row: int) -> str:
        line, _ = next(islice(self._records(), row + 1, None))
        return f"{self.path}, line {line}"

    @property
    def _separator(self) -> str:
        return "\t" if self.path.suffix.lower() == ".tsv" else ","

    def _find_ragged_row(self) -> str | None:
        expected = len(self.column_names())
        for line, fields in self._records():
            if len(fields) != expected:
                return f"{self.path}, line {line}: {len(fields)} values for {expected} columns"
        return None

    def _records(self) -> Iterator[tuple[int, list[str]]]:
        """Slow, and only for the header and for messages: Arrow does not count lines."""
        with self.path.open(encoding="utf-8-sig", errors="replace", newline="") as text:
            reader, line = csv.reader(text, delimiter=self._separator), 1
            try:
                for fields in reader:
                    if fields:
                        yield line, fields
                    line = reader.line_num + 1
            except csv.Error as error:
                raise UserError(f"{self.path}, line {line}: {error}") from None
