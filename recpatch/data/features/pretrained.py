"""Vectors from a file, matched to a table's rows by raw id."""

import numpy as np
import pyarrow as pa

from recpatch.config.schema.root import Config
from recpatch.data.columns.lists import read_lists
from recpatch.data.columns.numbers import read_numbers
from recpatch.data.columns.validation import raise_where
from recpatch.data.features.encoder import Encoder
from recpatch.data.io.base import ColumnRequest
from recpatch.data.io.side_table_file import SideTableFile
from recpatch.data.rows import Rows


def open_pretrained(config: Config, name: str) -> SideTableFile:
    options = config.id_features[name].pretrained
    assert options is not None
    path = "features", name, "pretrained"
    first = SideTableFile(config, options, path, ColumnRequest([options.key])).files[0]
    # A column without a name is pandas' index.
    others = [n for n in first.stored_names() if n and n not in first.matches(options.key)]
    columns = [options.vector] if options.vector else others
    numeric = frozenset(columns if len(columns) > 1 else ())
    table = SideTableFile(config, options, path, ColumnRequest([options.key, *columns], numeric))
    table.columns = columns
    return table


def read_pretrained(config: Config, name: str, encoder: Encoder) -> Rows:
    """The `rows` of the table that the file has an id for, and their `vectors`."""
    table, path, dim = (
        open_pretrained(config, name),
        ("features", name, "pretrained"),
        config.dim_of(name),
    )
    codes, order = table.index
    parts = [table.rows.read(column, _complete_vectors) for column in table.columns]
    vectors = np.column_stack([np.empty((len(table.rows), 0)), *parts]).astype(np.float32)
    if vectors.shape[1] != dim:
        problem = f"its vectors hold {vectors.shape[1]} numbers, not {dim}; set the feature's dim"
        raise config.error(path, problem)
    rows = encoder.look_up(name, codes)
    known = (rows >= 0) & (rows < encoder.table_rows(name))
    if not known.any():
        raise config.error(path, f"none of the ids in {table.name} is in the training rows")
    return Rows({"rows": rows[known], "vectors": vectors[order[known]]}, {})


def _complete_vectors(column: pa.Array) -> np.ndarray:
    lengths, values = read_lists(column, None, read_numbers)
    length = max(1, int(np.bincount(lengths).argmax()))
    raise_where(lengths != length, column, f"does not hold {length} numbers, as the other rows do")
    vectors = values.reshape(-1, length)
    raise_where(np.isnan(vectors).any(axis=1), column, "lacks a number")
    return vectors
