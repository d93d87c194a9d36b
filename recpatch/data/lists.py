"""Columns with several values in a row: real lists, or text such as `a|b` or `[1, 2]`."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recpatch.config.features import MAX_LIST_LENGTH
from recpatch.data.bad_value import BadValue, is_text, refuse_where


def is_list(kind: pa.DataType) -> bool:
    return (
        pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    )


def read_lists(
    column: pa.Array, separator: str | None, convert: Callable[[pa.Array], np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's count of values, and all the values, converted."""
    if is_text(column):
        column = _split(column, separator)
    elif not is_list(column.type):
        return column.is_valid().to_numpy(False).astype(np.int64), convert(column.drop_null())
    lengths = pc.list_value_length(column).fill_null(0).to_numpy().astype(np.int64)
    refuse_where(
        lengths > MAX_LIST_LENGTH,
        pa.array(lengths),
        f"values are more than the {MAX_LIST_LENGTH:,} that a row may list",
    )
    try:
        return lengths, convert(pc.list_flatten(column))
    except BadValue as bad:
        bad.rows = np.unique(np.searchsorted(lengths.cumsum(), bad.rows, side="right"))
        raise


def _split(texts: pa.Array, separator: str | None) -> pa.Array:
    if separator is None:  # As JSON, Python and NumPy print a list.
        texts = pc.replace_substring_regex(texts, r"""^\s*\[|\]\s*$|["']""", "")
    texts = pc.utf8_trim_whitespace(texts)
    texts = pc.if_else(pc.equal(texts, ""), None, texts)
    if separator is not None:
        return pc.split_pattern(texts, separator)
    return pc.if_else(
        pc.match_substring(texts, ","),
        pc.split_pattern(texts, ","),
        pc.utf8_split_whitespace(texts),
    )
