"""Write tables to Parquet or CSV, a block at a time."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from recpatch.data.columns.ids import as_text
from recpatch.errors import UserError
from recpatch.utils.atomic_io import atomic_write, writing_to

_FORMULA = r"^([\t\r\n]|[\s\p{Z}]*[=+\-@\x{FF1D}\x{FF0B}\x{FF0D}\x{FF20}])"
_NUMBER = r"^[-+](\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"


@contextmanager
def table_writer(path: Path) -> Iterator[Callable[[pa.Table], None]]:
    """The file appears, or is replaced, only once the block has ended well."""
    is_csv = path.suffix.lower() == ".csv"
    if path.is_dir() or not (is_csv or path.suffix.lower() in (".parquet", ".pq")):
        raise UserError(f"{path} must be a file that ends in .parquet or .csv")
    writer: Any = None

    def write(table: pa.Table) -> None:
        nonlocal writer
        with writing_to(path):
            if is_csv:
                file.write(_as_csv(table, with_header=not file.tell()))
                return
            writer = writer or stack.enter_context(
                pyarrow.parquet.ParquetWriter(file, table.schema)
            )
            writer.write_table(table)

    with writing_to(path), ExitStack() as stack:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = stack.enter_context(stack.enter_context(atomic_write(path)).open("wb"))
        yield write


def as_json_text(column: pa.Array) -> pa.Array:
    """Lists and objects as JSON, and anything else as plain text."""
    if not pa.types.is_nested(column.type):
        return as_text(column)
    if pa.types.is_list(column.type) and pa.types.is_float32(column.type.value_type):
        # Python would spell out digits that a float32 does not have.
        inner = pc.binary_join(column.cast(pa.list_(pa.string())), ", ")
        return pc.binary_join_element_wise("[", inner, "]", "")
    texts = (
        v if v is None else json.dumps(v, ensure_ascii=False, default=str)
        for v in column.to_pylist()
    )
    return pa.array(texts, pa.string())


def _as_csv(table: pa.Table, with_header: bool) -> bytes:
    sink = pa.BufferOutputStream()
    pyarrow.csv.write_csv(
        _for_spreadsheets(table), sink, pyarrow.csv.WriteOptions(include_header=with_header)
    )
    data = sink.getvalue().to_pybytes()
    # Readers would pass over a blank line, and so shift the rows after it.
    return re.sub(rb"(?m)^\n", b'""\n', data) if table.num_columns == 1 else data


def _for_spreadsheets(table: pa.Table) -> pa.Table:
    columns = [column.combine_chunks() for column in table.columns]
    is_number = [pa.types.is_integer(c.type) or pa.types.is_floating(c.type) for c in columns]
    safe = [
        c if plain else _defused(as_json_text(c))
        for c, plain in zip(columns, is_number, strict=True)
    ]
    return pa.table(safe, names=_defused(pa.array(table.column_names)).to_pylist())


def _defused(texts: pa.Array) -> pa.Array:
    """A spreadsheet shows what follows an apostrophe as text."""
    is_formula = pc.and_not(*(pc.match_substring_regex(texts, p) for p in (_FORMULA, _NUMBER)))
    return pc.if_else(is_formula, pc.binary_join_element_wise("'", texts, ""), texts)
