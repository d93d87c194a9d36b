"""Numbers and labels from a column of any type."""

from bisect import bisect_left

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recpatch.data.bad_value import BadValue, refuse_where

_MISSING_WORDS = pa.array(["", "na", "n/a", "nan", "null", "none", "\\n"])
_TRUTH_WORDS = {"true": "1", "yes": "1", "false": "0", "no": "0"}
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def read_numbers(column: pa.Array) -> np.ndarray:
    """float64, with NaN where a value is missing."""
    numbers = _as_float(column).to_numpy(zero_copy_only=False)
    refuse_where(np.abs(numbers) > _FLOAT32_MAX, column, "is infinite, or too large for float32")
    return numbers


def read_binary_labels(column: pa.Array, at_least: float | None) -> np.ndarray:
    """0 or 1, with NaN where a label is missing."""
    if at_least is not None:
        if pa.types.is_float32(column.type):
            at_least = float(np.float32(at_least))  # Or a stored 0.7 would be under 0.7.
        numbers = read_numbers(column)
        return np.where(np.isnan(numbers), np.nan, numbers >= at_least)
    problem = "is not a binary label (0 or 1, -1 or 1, true or false, yes or no)"
    try:
        labels = read_numbers(column)
    except BadValue as bad:
        raise BadValue(bad.row, bad.value, problem) from None
    problem += "; to make one from a number, set at_least"
    refuse_where(~np.isin(labels, (-1, 0, 1)) & ~np.isnan(labels), column, problem)
    return np.maximum(labels, 0)


def without_missing_words(texts: pa.Array) -> pa.Array:
    """Trimmed and in lower case, with nulls for NA and the like."""
    texts = pc.utf8_lower(pc.utf8_trim_whitespace(texts))
    return pc.if_else(pc.is_in(texts, _MISSING_WORDS), None, texts)


def _as_float(column: pa.Array) -> pa.Array:
    is_text = pa.types.is_string(column.type) or pa.types.is_large_string(column.type)
    if (numbers := _cast(column)) is not None:
        return numbers
    if not is_text:
        raise BadValue(0, column[0].as_py(), f"is not a number; the column holds {column.type}")
    texts = without_missing_words(column)
    for word, digit in _TRUTH_WORDS.items():
        texts = pc.if_else(pc.equal(texts, word), digit, texts)
    if (numbers := _cast(texts)) is not None:
        return numbers
    row = bisect_left(range(len(texts)), True, key=lambda last: _cast(texts[: last + 1]) is None)
    raise BadValue(row, column[row].as_py(), "is not a number")


def _cast(column: pa.Array) -> pa.Array | None:
    try:
        return column.cast(pa.float64(), safe=False)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return None
