"""Read columns with several values in a row: Arrow lists, or text such as `a|b` or `[1, 2]`."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recpatch.config.schema.features import MAX_LIST_LENGTH
from recpatch.data.columns.validation import BadValue, is_text, mask, raise_where

_BRACKETED = r"(?s)^(\[.*\]|\{.*\})$"
# The separators that also occur between the items of a list in brackets.
_SEPARATORS_IN_BRACKETS = (",", " ", ", ")


def is_list(dtype: pa.DataType) -> bool:
    return (
        pa.types.is_list(dtype)
        or pa.types.is_large_list(dtype)
        or pa.types.is_fixed_size_list(dtype)
    )


def read_lists(
    column: pa.Array, separator: str | None, convert: Callable[[pa.Array], np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the length of each row's list, and the values of all rows after `convert`."""
    lengths, values = flatten_lists(column, separator)
    try:
        return lengths, convert(values)
    except BadValue as error:
        # The error holds positions among the flattened values. Turn them into rows.
        error.rows = np.unique(np.searchsorted(lengths.cumsum(), error.rows, side="right"))
        raise


def flatten_lists(column: pa.Array, separator: str | None) -> tuple[np.ndarray, pa.Array]:
    """Return the length of each row's list, and the values of all rows.

    A null is an empty list, and a single value that is not text is a list of one.
    """
    if is_text(column):
        column = _split(column, separator)
    elif not is_list(column.type):
        return mask(column.is_valid()).astype(np.int64), column.drop_null()
    lengths = pc.list_value_length(column).fill_null(0).to_numpy().astype(np.int64)
    problem = f"values are more than the {MAX_LIST_LENGTH:,} that a row may list"
    raise_where(lengths > MAX_LIST_LENGTH, pa.array(lengths), problem)
    return lengths, pc.list_flatten(column)


def _split(texts: pa.Array, separator: str | None) -> pa.Array:
    """Split at `separator`. A list in brackets is recognized whatever the separator is."""
    texts = _empty_to_null(pc.utf8_trim_whitespace(texts))
    if separator is None:
        return _split_bracketed(texts)
    is_bracketed = pc.match_substring_regex(texts, _BRACKETED)
    if not pc.any(is_bracketed).as_py():
        return pc.split_pattern(texts, separator)
    if separator not in _SEPARATORS_IN_BRACKETS:
        # With the separator |, the text `[a]|[b]` is two values that happen to have brackets.
        is_bracketed = pc.and_not(is_bracketed, pc.match_substring(texts, separator))
    return pc.if_else(is_bracketed, _split_bracketed(texts), pc.split_pattern(texts, separator))


def _split_bracketed(texts: pa.Array) -> pa.Array:
    """Split lists as JSON, Python, NumPy or Postgres prints them. The brackets are optional."""
    items = pc.replace_substring_regex(texts, r"^[\[{]\s*|\s*[\]}]$", "")
    # NumPy puts only spaces between its quoted strings.
    items = pc.replace_substring_regex(items, r"'\s+'", "','")
    is_comma_separated = pc.match_substring_regex(items, r"""[,"']""")
    items = pc.replace_substring_regex(_empty_to_null(items), r"""["']""", "")
    return pc.if_else(
        is_comma_separated, pc.split_pattern(items, ","), pc.utf8_split_whitespace(items)
    )


def _empty_to_null(texts: pa.Array) -> pa.Array:
    return pc.if_else(pc.equal(texts, ""), None, texts)
