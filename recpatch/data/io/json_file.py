"""JSON Lines."""

import json
from collections.abc import Callable, Iterator
from functools import cache, cached_property, partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from recpatch.data.columns.lists import is_list
from recpatch.data.io.base import Block, DataFile, FileSplit
from recpatch.data.io.text_decoding import Lines, TextFile, whole_lines
from recpatch.errors import UserError


class JsonFile(DataFile):
    text: TextFile

    def describe(self) -> str:
        return ", ".join(filter(None, [self.text.compression, self.text.encoding, "JSON Lines"]))

    def stored_names(self) -> list[str]:
        return list(dict.fromkeys(key for record in self._sampled for key in record))

    def matches(self, name: str) -> list[str]:
        """Writers leave out the keys of nulls, so one may first occur long after the sample."""
        found = super().matches(name)
        if not found and name in self.wanted.names:
            keys = json.dumps(name).encode(), json.dumps(name, ensure_ascii=False).encode()
            blocks = self.text.blocks(None, whole_lines)
            if self.may_lack_columns or any(
                key + b":" in lines.data for lines in blocks for key in keys
            ):
                self._sampled.append({name: None})
                return [name]
        return found

    def list_columns(self) -> list[str]:
        return list(
            {
                k
                for record in self._sampled
                for k, value in record.items()
                if isinstance(value, list)
            }
        )

    def pieces(self) -> list[FileSplit]:
        return self.text.pieces()

    def read_stored(self, names: dict[str, str], piece: FileSplit) -> Iterator[Block]:
        for lines in self.text.blocks(piece, whole_lines):
            yield self._read_typed(lines, names) or self._read_as_text(lines, names)

    @cached_property
    def _sampled(self) -> list[dict[str, Any]]:
        records = [record for record in map(_load, self.text.sample.split("\n")) if record]
        if not records and self.text.sample.strip():
            raise UserError(
                f"{self.name} is not JSON Lines, which has one whole object on each line"
            )
        return records

    def _read_typed(self, lines: Lines, names: dict[str, str]) -> Block | None:
        """None where Arrow fails on mixed types, or guesses one that loses something."""
        options = pyarrow.json.ReadOptions(use_threads=False, block_size=len(lines.data) + 1)
        try:
            table = pyarrow.json.read_json(pa.BufferReader(lines.data), options)
        except pa.ArrowException:
            return None
        columns = {
            name: table[stored].combine_chunks()
            if stored in table.column_names
            else pa.nulls(len(table))
            for name, stored in names.items()
        }
        for column in columns.values():
            values = pc.list_flatten(column) if is_list(column.type) else column
            is_rounded = (
                pa.types.is_floating(values.type) and (pc.max(pc.abs(values)).as_py() or 0) >= 2**53
            )
            if is_rounded or pa.types.is_temporal(values.type):
                return None
        numbers = cache(
            lambda: [n for n, line in enumerate(lines.data.split(b"\n")) if line.strip()]
        )
        return Block(columns, lambda row: self._locate(lines, numbers()[row]))

    def _read_as_text(self, lines: Lines, names: dict[str, str]) -> Block:
        records, numbers = [], []
        bad_rows: list[Callable[[], str]] = []
        for number, line in enumerate(lines.data.decode().split("\n")):
            if (record := _load(line)) is not None:
                records.append(record)
                numbers.append(number)
            elif line.strip():
                bad_rows.append(partial(self._not_an_object, lines, number, line))
        columns = {
            name: _as_text([record.get(stored) for record in records])
            for name, stored in names.items()
        }
        return Block(columns, lambda row: self._locate(lines, numbers[row]), bad_rows)

    def _locate(self, lines: Lines, number: int) -> str:
        return f"{self.name}, line {lines.first() + number}"

    def _not_an_object(self, lines: Lines, number: int, line: str) -> str:
        return f"{self._locate(lines, number)}: not a JSON object: {line!r:.80}"


def _load(line: str) -> dict[str, Any] | None:
    try:
        # Numbers stay as they were written.
        record = json.loads(line, parse_int=str, parse_float=str, parse_constant=_constant)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None


def _constant(name: str) -> str | None:
    return None if name == "NaN" else name


def _as_text(values: list[Any]) -> pa.Array:
    def text(value: Any) -> str | None:
        return value if value is None or isinstance(value, str) else json.dumps(value)

    if not any(isinstance(value, list) for value in values):
        return pa.array(map(text, values), pa.string())
    lists = [value if value is None or isinstance(value, list) else [value] for value in values]
    return pa.array([items and list(map(text, items)) for items in lists], pa.list_(pa.string()))
