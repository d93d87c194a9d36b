"""Numbers, vectors and labels from a column of any type."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recpatch.data.columns.ids import MISSING, id_codes
from recpatch.data.columns.lists import read_lists
from recpatch.data.columns.validation import BadValue, is_text, mask, raise_where

_MISSING_WORDS = pa.array(["", "na", "n/a", "#n/a", "nan", "nat", "null", "none", "\\n"])
_TRUTH_WORDS = {"true": "1", "yes": "1", "t": "1", "false": "0", "no": "0", "f": "0"}
_NUMBER = r"^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf(inity)?)$"
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def read_numbers(column: pa.Array) -> np.ndarray:
    """float64, with NaN where a value is missing."""
    numbers = _as_float(column).to_numpy(zero_copy_only=False)
    raise_where(np.abs(numbers) > _FLOAT32_MAX, column, "is infinite, or too large for float32")
    return numbers


def read_vectors(column: pa.Array, length: int, separator: str | None) -> np.ndarray:
    """[rows, length]. An empty row is all NaN."""
    lengths, values = read_lists(column, separator, read_numbers)
    raise_where((lengths != length) & (lengths != 0), column, f"does not hold {length} numbers")
    vectors = np.full((len(column), length), np.nan)
    vectors[lengths > 0] = values.reshape(-1, length)
    return vectors


def read_binary_labels(
    column: pa.Array, at_least: float | None, positive: str | float | None
) -> np.ndarray:
    """0 or 1, with NaN where a label is missing."""
    if positive is not None:
        texts = without_missing_words(column.cast(pa.string()))
        codes, (wanted,) = id_codes(texts), id_codes(pa.array([str(positive).lower()]))
        return np.where(codes == MISSING, np.nan, codes == wanted)
    if at_least is not None:
        if pa.types.is_float32(column.type):
            at_least = float(np.float32(at_least))  # Or a stored 0.7 would be under 0.7.
        numbers = read_numbers(column)
        return np.where(np.isnan(numbers), np.nan, numbers >= at_least)
    problem = "is not a binary label (0 or 1, -1 or 1, true or false, yes or no); set "
    try:
        labels = read_numbers(column)
    except BadValue as bad:
        raise BadValue(
            bad.rows, bad.value, problem + "positive to name the positive value"
        ) from None
    raise_where(
        ~np.isin(labels, (-1, 0, 1)) & ~np.isnan(labels), column, problem + "at_least or positive"
    )
    raise_where((labels == -1) & (labels == 0).any(), column, "is a third label beside 0 and 1")
    return np.maximum(labels, 0)


def without_missing_words(texts: pa.Array) -> pa.Array:
    """Trimmed and in lower case, with nulls for NA and the like."""
    texts = pc.utf8_lower(pc.utf8_trim_whitespace(texts))
    return pc.if_else(pc.is_in(texts, _MISSING_WORDS), None, texts)


def _as_float(column: pa.Array) -> pa.Array:
    try:
        return column.cast(pa.float64(), safe=False)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        if not is_text(column):
            problem = f"is not a number; the column holds {column.type}"
            raise_where(mask(column.is_valid()), column, problem)
            return pa.nulls(len(column), pa.float64())
    texts = pc.replace_substring(without_missing_words(column), "\N{MINUS SIGN}", "-")
    for word, digit in _TRUTH_WORDS.items():
        texts = pc.if_else(pc.equal(texts, word), digit, texts)
    unclear = mask(pc.match_substring_regex(texts, r"^-?\d{1,3},\d{3}$"))
    raise_where(unclear, column, "may have a decimal comma or not; set format.decimal")
    raise_where(
        mask(pc.invert(pc.match_substring_regex(texts, _NUMBER))), column, "is not a number"
    )
    return texts.cast(pa.float64())
