"""Read JSON Lines, which has one object on each line."""

import json
from collections.abc import Callable, Iterator
from functools import cache, cached_property, partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from recpatch.config.schema.data import Files
from recpatch.data.columns.lists import is_list
from recpatch.data.io.base import Block, ColumnRequest, DataFile, FileSplit
from recpatch.data.io.text_decoding import Lines, TextFile, end_of_last_line
from recpatch.errors import UserError
from recpatch.utils.filesystem import FileInfo


class JsonFile(DataFile):
    """Arrow parses each block if it can do so without loss. Otherwise Python parses it, as text."""

    def __init__(
        self, file_info: FileInfo, options: Files, request: ColumnRequest, text: TextFile
    ) -> None:
        super().__init__(file_info, options, request)
        self._text = text
        # Requested keys that the first records lack, but that count as columns all the same.
        self._late_keys: list[str] = []

    def describe(self) -> str:
        return ", ".join(filter(None, [self._text.compression, self._text.encoding, "JSON Lines"]))

    def stored_names(self) -> list[str]:
        sample_keys = dict.fromkeys(key for record in self._sample_records for key in record)
        return [*sample_keys, *self._late_keys]

    def matches(self, name: str) -> list[str]:
        """Also search the rest of the file, since writers leave out the keys of null values."""
        matches = super().matches(name)
        if matches or name not in self.wanted.names:
            return matches
        if self.may_lack_columns or self._has_key_anywhere(name):
            self._late_keys.append(name)
            return [name]
        return []

    def list_columns(self) -> list[str]:
        names = set()
        for record in self._sample_records:
            names |= {key for key, value in record.items() if isinstance(value, list)}
        return list(names)

    def pieces(self) -> list[FileSplit]:
        return self._text.splits()

    def read_stored(self, names: dict[str, str], split: FileSplit) -> Iterator[Block]:
        for lines in self._text.blocks(split, end_of_last_line):
            yield self._parse_with_arrow(lines, names) or self._parse_as_text(lines, names)

    @cached_property
    def _sample_records(self) -> list[dict[str, Any]]:
        sample = self._text.sample
        records = [record for record in map(_parse_object, sample.split("\n")) if record]
        if not records and sample.strip():
            raise UserError(
                f"{self.name} is not JSON Lines, which has one whole object on each line"
            )
        return records

    def _has_key_anywhere(self, name: str) -> bool:
        escaped = f"{json.dumps(name)}:".encode()
        literal = f"{json.dumps(name, ensure_ascii=False)}:".encode()
        blocks = self._text.blocks(None, end_of_last_line)
        return any(escaped in lines.data or literal in lines.data for lines in blocks)

    def _parse_with_arrow(self, lines: Lines, names: dict[str, str]) -> Block | None:
        """Return None if Arrow fails, as on mixed types, or infers a type that loses something."""
        options = pyarrow.json.ReadOptions(use_threads=False, block_size=len(lines.data) + 1)
        try:
            table = pyarrow.json.read_json(pa.BufferReader(lines.data), options)
        except pa.ArrowException:
            return None
        columns = {}
        for name, stored_name in names.items():
            if stored_name in table.column_names:
                columns[name] = table[stored_name].combine_chunks()
            else:
                columns[name] = pa.nulls(len(table))
        if any(map(_has_lossy_type, columns.values())):
            return None

        @cache
        def line_indices() -> list[int]:
            return [index for index, line in enumerate(lines.data.split(b"\n")) if line.strip()]

        return Block(columns, lambda row: self._locate(lines, line_indices()[row]))

    def _parse_as_text(self, lines: Lines, names: dict[str, str]) -> Block:
        records = []
        line_indices = []
        bad_rows: list[Callable[[], str]] = []
        for index, line in enumerate(lines.data.decode().split("\n")):
            record = _parse_object(line)
            if record is not None:
                records.append(record)
                line_indices.append(index)
            elif line.strip():
                bad_rows.append(partial(self._describe_bad_line, lines, index, line))
        columns = {
            name: _text_column([record.get(stored_name) for record in records])
            for name, stored_name in names.items()
        }
        return Block(columns, lambda row: self._locate(lines, line_indices[row]), bad_rows)

    def _locate(self, lines: Lines, index: int) -> str:
        return f"{self.name}, line {lines.first_line_number() + index}"

    def _describe_bad_line(self, lines: Lines, index: int, line: str) -> str:
        return f"{self._locate(lines, index)}: not a JSON object: {line!r:.80}"


def _has_lossy_type(column: pa.Array) -> bool:
    """Whether Arrow turned text into times, or may have rounded large integers to floats."""
    values = pc.list_flatten(column) if is_list(column.type) else column
    if pa.types.is_floating(values.type):
        largest = pc.max(pc.abs(values)).as_py()
        return largest is not None and largest >= 2**53
    return pa.types.is_temporal(values.type)


def _parse_object(line: str) -> dict[str, Any] | None:
    """Return the line's object, with its numbers as they were written. None if it has none."""
    try:
        record = json.loads(line, parse_int=str, parse_float=str, parse_constant=_parse_constant)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None


def _parse_constant(name: str) -> str | None:
    return None if name == "NaN" else name


def _text_column(values: list[Any]) -> pa.Array:
    """Build a column of strings, or of lists of strings if any value is a list."""
    if any(isinstance(value, list) for value in values):
        return pa.array([_as_list_of_text(value) for value in values], pa.list_(pa.string()))
    return pa.array(map(_as_text, values), pa.string())


def _as_list_of_text(value: Any) -> list[str | None] | None:
    if value is None:
        return None
    items = value if isinstance(value, list) else [value]
    return [_as_text(item) for item in items]


def _as_text(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value
    return json.dumps(value)
