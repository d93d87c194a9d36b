"""Delimited text. Every column is read as text, so no type is ever guessed."""

import re
from collections.abc import Iterator
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from recpatch.data.columns.validation import mask
from recpatch.data.io import base
from recpatch.data.io.base import Block, DataFile, FileSplit
from recpatch.data.io.csv_dialect import (
    Dialect,
    detect_decimal_mark,
    detect_dialect,
    with_plain_numbers,
)
from recpatch.data.io.text_decoding import Lines, TextFile, whole_lines
from recpatch.errors import UserError

MISSING_WORDS = ["NULL", "null", "\\N"]
_MISSING = ["", *MISSING_WORDS]
# These may be ids, as the country NA is. They are missing only among numbers.
_PERHAPS_MISSING = ["NA", "N/A", "n/a", "#N/A", "NaN", "nan", "None"]


_TAKEN = "{} in column {!r} is taken as {}; format.missing can say otherwise"
_THOUSANDS_OR_DECIMALS = r"^-?[1-9]\d{0,2}\.\d{3}$"


def _occurs(word: bytes, data: bytes) -> bool:
    """The search for one byte is many times faster, and mostly settles it."""
    return all(byte in data for byte in word) and word in data


class CsvFile(DataFile):
    text: TextFile

    @cached_property
    def dialect(self) -> Dialect:
        found = detect_dialect(self.text.sample, self.options, self.wanted.names)
        if found.names and self.options.format.header_line not in (None, found.header_line):
            raise UserError(f"{self.name} has no header on line {self.options.format.header_line}")
        return found

    def describe(self) -> str:
        header = (
            f"header on line {self.dialect.header_line}"
            if self.dialect.header_line
            else "no header"
        )
        found = [self.text.compression, self.text.encoding, f"separator {self.dialect.separator!r}"]
        return ", ".join(filter(None, [*found, f"decimal mark {self._decimal or '.'!r}", header]))

    def stored_names(self) -> list[str]:
        return self.dialect.names

    def pieces(self) -> list[FileSplit]:
        head = self.text.sample.encode().split(b"\n")[: self.dialect.header_line]
        return self.text.pieces() if sum(map(len, head)) + len(head) < base.PIECE_BYTES else [None]

    def read_stored(self, names: dict[str, str], piece: FileSplit) -> Iterator[Block]:
        to_skip = self.dialect.header_line if not piece or not piece[0] else 0
        for lines in self.text.blocks(piece, self._whole_records):
            *skipped, data = lines.data.split(b"\n", to_skip)
            to_skip -= len(skipped)
            if data and not data.isspace():
                yield self._clean(self._parse(lines.after(len(skipped), data), names), data)

    def missing_words(self, name: str) -> list[str]:
        """Those that `read` takes for a missing value in this column."""
        if self.options.format.missing is not None:
            return self.options.format.missing
        is_numeric = name in self.wanted.numeric or name in self._all_numbers
        return [*MISSING_WORDS, *_PERHAPS_MISSING] if is_numeric else MISSING_WORDS

    def _whole_records(self, data: bytes) -> int:
        if not self.dialect.quotes or b'"' not in data:
            return whole_lines(data)
        separator = re.escape(self.dialect.separator[0]).encode()
        # A quote opens a value only at its start, so that 5" of something opens none.
        on_one_line = rb'(?: *+"(?:[^"\n]++|"")*+"|(?! *"))[^%s\n]*+' % separator
        # Text after its end shows that a quote over several lines was never meant as one.
        value = rb'(?:%s| *+"(?:[^"]++|"")*+"[ \r]*+)' % on_one_line
        found = re.match(
            rb"(?:%s(?:%s%s)*+\n)*+" % (value, separator, value), self._unescaped(data)
        )
        return found.end() if found else 0

    def _unescaped(self, data: bytes) -> bytes:
        """Spark writes a quote inside a value with a backslash. The length stays the same."""
        ends = re.escape(self.dialect.separator[0]).encode()
        uses_backslashes = _occurs(b'\\"', data) and re.search(rb'\\"[^%s\r\n]' % ends, data)
        return data.replace(b'\\"', b'""') if uses_backslashes and self.dialect.quotes else data

    def _parse(self, lines: Lines, names: dict[str, str]) -> Block:
        lines = lines.after(0, self._unescaped(lines.data))
        dialect, ragged = self.dialect, []
        data, has_quotes = lines.data, dialect.quotes and b'"' in lines.data
        if dialect.separator != dialect.delimiter:
            data = data.replace(dialect.separator.encode(), dialect.delimiter.encode())
        if has_quotes and _occurs(b' "', data):
            start = rb"(?<![^%s\n])" % re.escape(dialect.delimiter).encode()
            data = re.sub(start + rb' *+("(?:[^"]++|"")*+")', rb"\1", data)

        def set_aside(row: Any) -> str:
            ragged.append(
                (row.number - 1, row.actual_columns, row.text.strip(f'{dialect.delimiter} \t"'))
            )
            return "skip"

        positions = {name: str(dialect.names.index(stored)) for name, stored in names.items()}
        table = pyarrow.csv.read_csv(
            pa.py_buffer(data),
            pyarrow.csv.ReadOptions(
                use_threads=False,
                block_size=len(data) + 1,
                column_names=list(map(str, range(len(dialect.names)))),
            ),
            pyarrow.csv.ParseOptions(
                delimiter=dialect.delimiter,
                quote_char=has_quotes and '"',
                newlines_in_values=has_quotes,
                invalid_row_handler=set_aside,
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(positions.values(), pa.string()),
                include_columns=list(set(positions.values())),
                null_values=[""],
                strings_can_be_null=True,
                check_utf8=False,
            ),
        )
        starts = cache(lambda: [first for first, _, _ in dialect.records(lines.data.decode())])

        def locate(record: int) -> str:
            return (
                f"{self.name}, line {lines.first() - 1 + starts()[min(record, len(starts()) - 1)]}"
            )

        def describe(record: int, count: int, text: str) -> str:
            return (
                f"{locate(record)}: {count} values for {len(dialect.names)} columns: {text!r:.80}"
            )

        columns = {name: table[position].combine_chunks() for name, position in positions.items()}
        records = np.delete(
            np.arange(len(table) + len(ragged)), np.array([r for r, _, _ in ragged], int)
        )
        candidates = np.ones(len(table), bool)
        for name, column in columns.items():
            if candidates.any():
                is_void = pc.is_in(
                    pc.utf8_trim_whitespace(column), pa.array(["", None, names[name]])
                )
                candidates &= mask(is_void)
        if candidates.any():
            # Nothing but separators, as spreadsheets leave them, or the header again, as cat does.
            fields = [
                [f.strip() for f in row] for _, _, row in dialect.records(lines.data.decode())
            ]
            void = [n for n, row in enumerate(fields) if not any(row) or row == dialect.names]
            kept = ~(candidates & np.isin(records, void))
            columns, records = {name: c.filter(kept) for name, c in columns.items()}, records[kept]
        return Block(
            columns,
            lambda row: locate(records[row]),
            [partial(describe, *row) for row in ragged if row[2]],
        )

    def _clean(self, block: Block, data: bytes) -> Block:
        chosen = self.options.format.missing
        words = [*MISSING_WORDS, *_PERHAPS_MISSING] if chosen is None else chosen
        if any(_occurs(word.encode(), data) for word in (" ", *filter(None, words))):
            for name, column in block.columns.items():
                column, missing = pc.utf8_trim_whitespace(column), ["", *words]
                if chosen is None and name not in self.wanted.numeric:
                    is_missing = name in self._all_numbers
                    missing = missing if is_missing else _MISSING
                    found = column.filter(pc.is_in(column, pa.array(_PERHAPS_MISSING)))[
                        :1
                    ].to_pylist()
                    block.notes += [
                        _TAKEN.format(word, name, "missing" if is_missing else "a value")
                        for word in found
                    ]
                block.columns[name] = pc.if_else(pc.is_in(column, pa.array(missing)), None, column)
        numeric = self.wanted.numeric & set(block.columns)
        separator = self.dialect.separator
        signs = (sign.encode() for sign in " ,'\"" if sign != separator)
        if separator == ";" or not data.isascii() or any(sign in data for sign in signs):
            decimal = self._decimal or detect_decimal_mark(
                [block.columns[n] for n in numeric], separator
            )
            for name in numeric:
                column = block.columns[name]
                if decimal is None and separator == ";":
                    for row in np.flatnonzero(
                        mask(pc.match_substring_regex(column, _THOUSANDS_OR_DECIMALS))
                    )[:1]:
                        where = f"{block.locate(row)}, column {name!r}: {column[row].as_py()!r}"
                        raise UserError(
                            f"{where} may have a decimal point or not; set format.decimal"
                        )
                block.columns[name] = with_plain_numbers(column, decimal)
        return block

    @cached_property
    def _sampled(self) -> dict[str, pa.Array]:
        names = {
            n: match
            for n in self.wanted.names
            for match in self.matches(n)[:1]
            if match in self.dialect.names
        }
        data = self.text.sample.encode().split(b"\n", self.dialect.header_line)[-1]
        data = data[: self._whole_records(data)]
        columns = (
            self._parse(Lines(data, lambda: 1), names).columns if names and data.strip() else {}
        )
        return {name: pc.utf8_trim_whitespace(column) for name, column in columns.items()}

    @cached_property
    def _decimal(self) -> str | None:
        numbers = [column for name, column in self._sampled.items() if name in self.wanted.numeric]
        return self.options.format.decimal or detect_decimal_mark(numbers, self.dialect.separator)

    @cached_property
    def _all_numbers(self) -> frozenset[str]:
        """The columns that hold nothing but numbers at the start of the file."""
        found, words = set(), pa.array(_MISSING + _PERHAPS_MISSING)
        for name, column in self._sampled.items():
            values = column.drop_null()
            if pc.all(
                pc.match_substring_regex(
                    values.filter(pc.invert(pc.is_in(values, words))), r"^-?\d+([.,]\d+)?$"
                )
            ).as_py():
                found.add(name)
        return frozenset(found)
