"""Columns with several values in a row: real lists, or text such as `a|b` or `[1, 2]`."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recpatch.config.schema.features import MAX_LIST_LENGTH
from recpatch.data.columns.validation import BadValue, is_text, raise_where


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
    raise_where(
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
    """A list as JSON, Python, NumPy or Postgres prints it is one whatever the separator."""
    texts = pc.utf8_trim_whitespace(texts)
    texts = pc.if_else(pc.equal(texts, ""), None, texts)
    is_printed = pc.match_substring_regex(texts, r"(?s)^(\[.*\]|\{.*\})$")
    if separator is not None and not pc.any(is_printed).as_py():
        return pc.split_pattern(texts, separator)
    inner = pc.replace_substring_regex(texts, r"^[\[{]\s*|\s*[\]}]$", "")
    inner = pc.replace_substring_regex(inner, r"'\s+'", "','")
    has_marks = pc.match_substring_regex(inner, r"""[,"']""")
    inner = pc.replace_substring_regex(
        pc.if_else(pc.equal(inner, ""), None, inner), r"""["']""", ""
    )
    printed = pc.if_else(has_marks, pc.split_pattern(inner, ","), pc.utf8_split_whitespace(inner))
    if separator is None:
        return printed
    is_plain = (
        pc.or_(pc.invert(is_printed), pc.match_substring(texts, separator))
        if separator not in ", "
        else pc.invert(is_printed)
    )
    return pc.if_else(is_plain, pc.split_pattern(texts, separator), printed)
