"""Read vectors from a file, and match them to a table's rows by raw id."""

import numpy as np
import pyarrow as pa

from recpatch.config.root import Config
from recpatch.data.columns.lists import read_lists
from recpatch.data.columns.numbers import read_numbers
from recpatch.data.columns.validation import raise_where
from recpatch.data.features.encoder import Encoder
from recpatch.data.io.base import ColumnRequest
from recpatch.data.io.side_table_file import SideTableFile
from recpatch.data.rows import Rows
from recpatch.errors import UserError


def read_pretrained(encoder: Encoder, name: str, notes: list[str] | None = None) -> Rows:
    """Return the matrices `rows`, of the table's rows whose id the file has, and `vectors`.

    What the file's reader has to tell the user is added to `notes`.
    """
    config = encoder.config
    key = "features", name, "pretrained"
    table = _open(config, name)
    codes, file_rows = table.index
    if notes is not None:
        notes += table.notes
    columns = [table.rows.read(column, _read_complete_vectors) for column in table.columns]
    vectors = np.column_stack([np.empty((len(table.rows), 0)), *columns]).astype(np.float32)
    width, dim = vectors.shape[1], config.dim_of(name)
    if width != dim:
        problem = f"its vectors hold {width} numbers, not {dim}; set the feature's dim"
        raise config.error(key, problem)
    rows = encoder.look_up(name, codes)
    is_known = (rows >= 0) & (rows < encoder.table_rows(name))
    if not is_known.any():
        raise _no_id_error(config, name, table)
    return Rows({"rows": rows[is_known], "vectors": vectors[file_rows[is_known]]}, {})


def add_pretrained_ids(encoder: Encoder) -> tuple[Encoder, list[tuple[str, pa.Array]]]:
    """Add every id of its file to each vocabulary that takes them. Also returns those raw ids."""
    config, fitted, columns = encoder.config, dict(encoder.fitted), []
    for name in config.tables_with_all_pretrained_ids:
        table = _open(config, name)
        codes, _ = table.index
        vocabulary = fitted[f"vocabulary/{name}"]
        if not np.isin(codes, vocabulary).any():
            raise _no_id_error(config, name, table)
        fitted[f"vocabulary/{name}"] = np.union1d(vocabulary, codes)
        columns.append((name, table.keys))
    return Encoder(config, fitted), columns


def _no_id_error(config: Config, name: str, table: SideTableFile) -> UserError:
    problem = f"none of the ids in {table.name} is in the training rows"
    return config.error(("features", name, "pretrained"), problem)


def _open(config: Config, name: str) -> SideTableFile:
    options = config.pretrained_files[name]
    key = "features", name, "pretrained"
    if options.vector:
        columns = [options.vector]
    else:
        file = SideTableFile(config, options, key, ColumnRequest([options.key])).files[0]
        # A column without a name is pandas' index.
        columns = [n for n in file.stored_names() if n and n not in file.matches(options.key)]
    numeric = frozenset(columns if len(columns) > 1 else ())
    request = ColumnRequest([options.key, *columns], numeric, config.data.reader_rules)
    table = SideTableFile(config, options, key, request)
    table.columns = columns
    return table


def _read_complete_vectors(column: pa.Array) -> np.ndarray:
    lengths, values = read_lists(column, None, read_numbers)
    length = max(1, int(np.bincount(lengths).argmax()))
    raise_where(lengths != length, column, f"does not hold {length} numbers, as the other rows do")
    vectors = values.reshape(-1, length)
    raise_where(np.isnan(vectors).any(axis=1), column, "lacks a number")
    return vectors
