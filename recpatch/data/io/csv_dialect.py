"""Work out a delimited file's separator, its header and its decimal mark."""

import csv
import io
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from recpatch.config.schema.data import Files
from recpatch.data.io.base import folded

_SEPARATORS = (",", "\t", ";", "::", "|")
_LINES_TO_WEIGH = 100
# Stands in for a separator of several characters.
STAND_IN = "\x1f"
_GROUPED = r"^[-+]?[1-9]\d{{0,2}}({thousands}\d{{3}})+({decimal}\d*)?$"
_SPACES = "[ '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}]"

csv.field_size_limit(max(csv.field_size_limit(), 2**24))


@dataclass(frozen=True)
class Dialect:
    separator: str
    quotes: bool
    names: list[str]
    # The number of the header's last line, or 0.
    header_line: int

    @property
    def delimiter(self) -> str:
        return self.separator if len(self.separator.encode()) == 1 else STAND_IN

    def records(self, text: str) -> Iterator[tuple[int, int, list[str]]]:
        """The first and the last line, from 1, and the fields of each record. Slow."""
        lines = io.StringIO(
            text.replace(self.separator, self.delimiter).replace("\r", ""), newline="\n"
        )
        quoting: Any = csv.QUOTE_MINIMAL if self.quotes else csv.QUOTE_NONE
        reader, first = (
            csv.reader(
                lines,
                delimiter=self.delimiter,
                quoting=quoting,
                skipinitialspace=self.delimiter != " ",
            ),
            1,
        )
        for fields in reader:
            if fields:
                yield first, reader.line_num, fields
            first = reader.line_num + 1


def detect_dialect(sample: str, options: Files, wanted: list[str]) -> Dialect:
    """The one whose header has the most wanted names, and then whose rows are most alike."""
    chosen, known = options.format, set(map(folded, options.columns or wanted))
    best: tuple[tuple[float, ...], Dialect] | None = None
    for separator in [chosen.separator] if chosen.separator else _SEPARATORS:
        quotes = len(separator) == 1 if chosen.quotes is None else chosen.quotes
        records = islice(Dialect(separator, quotes, [], 0).records(sample), _LINES_TO_WEIGH)
        rows = [(line, [field.strip() for field in fields]) for _, line, fields in records]
        rows = [(line, fields) for line, fields in rows if any(fields)]
        if not rows:
            return Dialect(separator, quotes, [], 0)
        widths = Counter(len(fields) for _, fields in rows)
        usual = (
            len(options.columns) if options.columns else max(widths, key=lambda n: (widths[n], n))
        )
        candidates = [row for row in rows if row[0] == chosen.header_line] or rows

        def merit(row: tuple[int, list[str]], usual: int = usual) -> tuple[int, bool, bool]:
            found = len(known & set(map(folded, row[1])))
            return found, len(row[1]) == usual, 2 * sum(map(bool, row[1])) > len(row[1])

        line, names = max(candidates, key=merit)
        found = merit((line, names))[0]
        if options.columns:
            line, names = (
                chosen.header_line or (line if found == len(known) else 0),
                options.columns,
            )
        score = found * (not options.columns), usual > 1, widths[usual] / len(rows), usual
        if best is None or score > best[0]:
            best = score, Dialect(separator, quotes, names, line)
    assert best is not None
    return best[1]


def detect_decimal_mark(numbers: list[pa.Array], separator: str) -> str | None:
    """None if the values do not say. 1,234 alone says it only between semicolons."""

    def occurs(pattern: str, unless: str = "^$") -> bool:
        matches = (
            pc.and_not(pc.match_substring_regex(c, pattern), pc.match_substring_regex(c, unless))
            for c in numbers
        )
        return any(pc.any(found).as_py() for found in matches)

    with_commas = _GROUPED.format(thousands=",", decimal=r"\.")
    if occurs(r"^[-+]?[\d. ]*,\d+([eE][-+]?\d+)?$", "^$" if separator == ";" else with_commas):
        return ","
    if occurs(
        r"^[-+]?[\d,]*\.\d+([eE][-+]?\d+)?$",
        _GROUPED.format(thousands=r"\.", decimal=",") if separator == ";" else "^$",
    ):
        return "."
    return None


def with_plain_numbers(column: pa.Array, decimal: str | None) -> pa.Array:
    """Without thousands separators and with a decimal point. What is ambiguous is left to fail."""
    if not pc.any(
        pc.match_substring_regex(column, f"[,{'.' * (decimal == ',')}]|{_SPACES}")
    ).as_py():
        return column
    thousands = {",": rf"(\.|{_SPACES})", ".": f"(,|{_SPACES})", None: _SPACES}[decimal]
    grouped = pc.match_substring_regex(
        column, _GROUPED.format(thousands=thousands, decimal=f"[{decimal or '.'}]")
    )
    column = pc.if_else(grouped, pc.replace_substring_regex(column, thousands, ""), column)
    return pc.replace_substring(column, ",", ".") if decimal == "," else column
