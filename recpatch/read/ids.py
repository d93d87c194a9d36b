"""Give each id or class label one 64-bit code, however a file happens to store it.

An integer of up to 18 digits is its own code, whether it is stored as 12, "12" or 12.0. Any other
text, such as "007", is hashed into a range that no such integer reaches.
"""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import takewhile
from operator import is_not
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64_intdigest

from recpatch.config.schema.tasks import ClassLabel
from recpatch.hashing import splitmix64
from recpatch.read.values import (
    FEW_VALUES,
    BadValue,
    is_alphanumeric,
    is_text,
    mask,
    raise_where,
    text_lengths,
)

# The code of a missing id.
MISSING = np.iinfo(np.int64).min

# Text takes more of Arrow's calls than numbers do, so Python is the quicker for longer.
FEW_TEXTS = 8 * FEW_VALUES
_MAX_DIGITS = 18
_LEAST_WITH_DIGITS = np.array([0, 0, *(10**n for n in range(1, _MAX_DIGITS))])
_FEW_CODES = 2**9
_FIRST_HASH = 2**62
_HASH_COUNT = 2**62 - 1  # Leaves out 2^63 - 1, with which a ZCH table marks its free rows.

# Starts a text that spells a hash out. Unicode keeps this character for a program's own use.
_CODE_MARK = "\uffff"
_SPELT_CODE = re.compile(_CODE_MARK + "[0-9]{19}")
_INTEGER = r"^(0|-?[1-9][0-9]{0,17})$"
# In 1,000 the comma groups thousands.
_INTEGER_WITH_ZERO_FRACTION = (
    r"^(?:(0|-?[1-9][0-9]*)(?:\.0+|,00?|,0{4,})|(0|-?[1-9][0-9]{3,}),000)$"
)
# A long id that lost its last digits, in a spreadsheet (1.23E+17) or as a float (1.2345e18).
_ROUNDED = r"^\s*\d([.,]\d+E\+\d\d|\.\d+[eE]\+?(1[6-9]|[2-9]\d))\s*$"
# Floats as Java and R write them are included. Hex ids such as 1e5 have no point or sign.
_BOOLEAN_OR_EXPONENT = r"^(True|TRUE|False|FALSE|-?\d(\.\d+[eE][-+]?|[eE][-+])\d\d?)$"
_BOOLEANS = frozenset(["True", "TRUE", "False", "FALSE"])
_CAPITALIZED_BOOLEANS = pa.array(sorted(_BOOLEANS))
_SIGNS_OF_NUMBERS = "0123456789.,+-eE "
_PLAIN_WORD = re.compile(r"(?!(True|TRUE|False|FALSE)$)(\w+|[A-Za-z][\w.:@-]*)", re.ASCII)


def id_codes(column: pa.Array, are_distinct: bool = False) -> np.ndarray:
    """Return each row's int64 code, or MISSING. `are_distinct` saves looking for repeats.

    Raises:
        BadValue: A value is a list, or a number that has lost some of its digits.
    """
    dtype = column.type
    if pa.types.is_null(dtype):
        return np.full(len(column), MISSING)
    if pa.types.is_floating(dtype):
        return _float_codes(column)
    are_few_integers = dtype == pa.int64() and len(column) <= FEW_VALUES
    are_few = are_few_integers or (is_text(column) and len(column) <= FEW_TEXTS)
    if are_few and (codes := _plain_codes(column.to_pylist())) is not None:
        return codes
    if pa.types.is_integer(dtype) and _are_own_codes(column):
        return column.cast(pa.int64()).fill_null(MISSING).to_numpy()
    if pa.types.is_nested(dtype):
        raise_where(mask(column.is_valid()), column, "is not a single id")
        return np.full(len(column), MISSING)
    if are_distinct:
        return _codes_of_texts(as_text(column))
    encoded = as_text(column).dictionary_encode(null_encoding="encode")
    indices = encoded.indices.to_numpy()
    try:
        return _codes_of_texts(encoded.dictionary).take(indices)
    except BadValue as bad:
        raise_where(np.isin(indices, bad.rows), column, bad.problem)
        raise


def usual_codes(values: list[Any]) -> np.ndarray | None:
    """Return the `id_codes` of Python's integers, texts and None. None if there is another."""
    with suppress(BadValue, UnicodeError):
        if len(values) > FEW_TEXTS:
            with suppress(pa.ArrowException):  # Arrow sees the soonest that not all are text.
                return id_codes(pa.array(values, pa.string(), from_pandas=False))
        types = set(map(type, values)) - {NoneType}
        if not types <= {int, str}:
            return None
        if len(values) <= FEW_TEXTS and (codes := _plain_codes(values)) is not None:
            return codes
        if str not in types:
            with suppress(OverflowError):
                return id_codes(pa.array(values, pa.int64()))
        return id_codes(pa.array([v if v is None else str(v) for v in values], pa.string()))
    return None


def is_hashed(codes: np.ndarray) -> np.ndarray:
    """Mark the codes that are hashes, and not the id itself."""
    return codes >= _FIRST_HASH


def codes_as_text(codes: np.ndarray) -> pa.Array:
    """Return texts that have these codes, and do not show the ids that were hashed."""
    digits = pa.array(codes, mask=codes == MISSING).cast(pa.string()).fill_null("")
    return pc.if_else(is_hashed(codes), pc.binary_join_element_wise(_CODE_MARK, digits, ""), digits)


def places_among(in_order: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Like `np.searchsorted`, but quick for many values too."""
    if values.ndim != 1 or min(len(values), len(in_order)) <= _FEW_CODES:
        return np.searchsorted(in_order, values)
    # In order, each search finds the last one's path in the CPU's cache.
    order, places = values.argsort(), np.empty(len(values), np.intp)
    places[order] = np.searchsorted(in_order, values[order])
    return places


def positions_among(sorted_codes: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Return each code's position in `sorted_codes`, or MISSING if it is not there."""
    if not len(sorted_codes):
        return np.full_like(codes, MISSING)
    positions = np.minimum(places_among(sorted_codes, codes), len(sorted_codes) - 1)
    return np.where(sorted_codes[positions] == codes, positions, MISSING)


def crossed(codes: list[np.ndarray]) -> np.ndarray:
    """Hash each row's combination of codes into one. It is MISSING if any of them is."""
    hashes = np.zeros(len(codes[0]), np.uint64)
    for column_codes in codes:
        hashes = splitmix64(splitmix64(hashes) ^ column_codes.astype(np.uint64))
    is_missing = (np.stack(codes) == MISSING).any(axis=0)
    return np.where(is_missing, MISSING, _into_hash_range(hashes).astype(np.int64))


def as_text(column: pa.Array) -> pa.Array:
    """Cast to strings. Binary values that are not UTF-8, such as UUIDs, are written in hex."""
    try:
        return column.cast(pa.string())
    except pa.ArrowInvalid:
        texts = [None if value is None else bytes_as_text(value) for value in column.to_pylist()]
        return pa.array(texts, pa.string())


def bytes_as_text(value: bytes) -> str:
    """Decide for each value by itself, so that its id does not depend on the rows around it."""
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value.hex()


def _plain_codes(values: list[Any]) -> np.ndarray | None:
    codes = [*takewhile(partial(is_not, None), map(_plain_code, values))]
    return np.array(codes, np.int64) if len(codes) == len(values) else None


def _plain_code(value: int | str | None) -> int | None:
    """Return the code of an id that has no other spelling, and None for any other id."""
    if value is None or value == "":
        return MISSING
    if isinstance(value, int):
        return value if abs(value) < 10**_MAX_DIGITS else None
    is_word = value.isalnum() and value.isascii() and value not in _BOOLEANS
    if not (is_word or _PLAIN_WORD.fullmatch(value)):
        is_code = _SPELT_CODE.fullmatch(value) and int(value[1:]) < _FIRST_HASH + _HASH_COUNT
        return int(value[1:]) if is_code else None
    if value.isdigit() and len(value) <= _MAX_DIGITS and (value[0] != "0" or value == "0"):
        return int(value)
    return xxh3_64_intdigest(value.encode()) % _HASH_COUNT + _FIRST_HASH


def _are_own_codes(integers: pa.Array) -> bool:
    lowest, highest = pc.min_max(integers).as_py().values()
    return lowest is None or max(-lowest, highest) < 10**_MAX_DIGITS


def _codes_of_texts(texts: pa.Array) -> np.ndarray:
    codes = np.full(len(texts), MISSING)
    lengths = text_lengths(texts) * mask(texts.is_valid())
    is_integer = mask(pc.ascii_is_decimal(texts)) & (lengths <= _MAX_DIGITS)
    if is_integer.any():
        numbers = texts.filter(is_integer).cast(pa.int64()).to_numpy()
        has_no_leading_zero = numbers >= _LEAST_WITH_DIGITS[lengths[is_integer]]
        codes[is_integer] = numbers
        is_integer[is_integer] = has_no_leading_zero
    is_word = _is_plain_word(texts, lengths) & ~is_integer
    if is_word.any():
        codes[is_word] = _hash_codes(texts.filter(is_word))

    # Few ids are left for the slow regular expressions.
    is_left = (lengths > 0) & ~is_integer & ~is_word
    if is_left.any() and (is_code := _is_code(texts)).any():
        digits = pc.utf8_slice_codeunits(texts.filter(is_code), 1)
        codes[is_code] = digits.cast(pa.int64()).to_numpy()
        is_left &= ~is_code
    if is_left.any():
        others = texts.filter(is_left)
        is_rounded = np.zeros(len(codes), bool)
        is_rounded[is_left] = mask(pc.match_substring_regex(others, _ROUNDED))
        problem = "is an id whose last digits a float or a spreadsheet has dropped"
        raise_where(is_rounded, texts, problem)
        codes[is_left] = _text_codes(others)
    return codes


def _is_plain_word(texts: pa.Array, lengths: np.ndarray) -> np.ndarray:
    """Mark texts that have no other spelling, such as `a7f3` and `user_12`, or are integers."""
    if is_alphanumeric(texts):
        is_plain = lengths > 0
    else:
        is_plain = mask(pc.ascii_is_alnum(texts))
        is_trimmed = pc.equal(pc.ascii_trim(texts, " "), texts)
        is_no_number = pc.not_equal(pc.ascii_ltrim(texts, _SIGNS_OF_NUMBERS), "")
        is_plain |= mask(pc.ascii_is_printable(texts)) & mask(is_trimmed) & mask(is_no_number)
    if ((lengths == len("True")) | (lengths == len("False"))).any():
        is_plain &= ~mask(pc.is_in(texts, _CAPITALIZED_BOOLEANS))
    return is_plain


def _is_code(texts: pa.Array) -> np.ndarray:
    """Mark the texts that `codes_as_text` makes of hashes."""
    is_code = mask(pc.starts_with(texts, _CODE_MARK))
    if is_code.any():
        digits = pc.utf8_slice_codeunits(texts, 1)
        is_code &= mask(pc.ascii_is_decimal(digits)) & mask(pc.equal(pc.binary_length(digits), 19))
        is_code &= mask(pc.less(digits, str(_FIRST_HASH + _HASH_COUNT)))
    return is_code


def _text_codes(texts: pa.Array) -> np.ndarray:
    """Compute the codes of any texts, after bringing each to its canonical spelling."""
    texts = pc.utf8_trim_whitespace(texts)
    texts = pc.replace_substring_regex(texts, _INTEGER_WITH_ZERO_FRACTION, r"\1\2")
    needs_respelling = pc.match_substring_regex(texts, _BOOLEAN_OR_EXPONENT)
    if pc.any(needs_respelling).as_py():
        respelled = map(_canonical_spelling, texts.filter(needs_respelling).to_pylist())
        texts = pc.replace_with_mask(texts, needs_respelling, pa.array(respelled, pa.string()))
    is_integer = mask(pc.match_substring_regex(texts, _INTEGER))
    is_word = ~is_integer & mask(pc.not_equal(texts, ""))
    codes = np.full(len(texts), MISSING)
    codes[is_integer] = texts.filter(is_integer).cast(pa.int64()).to_numpy()
    codes[is_word] = _hash_codes(_compose_accents(texts.filter(is_word)))
    return codes


def _canonical_spelling(text: str) -> str:
    """Turn TRUE into true, and 1.2E1 into 12."""
    if text.isalpha():
        return text.lower()
    number = float(text)
    return str(int(number)) if number.is_integer() else text


def _compose_accents(words: pa.Array) -> pa.Array:
    """Normalize to NFC, since macOS prefers to store an accent apart from its letter."""
    if mask(pc.string_is_ascii(words)).all():
        return words
    return pa.array([unicodedata.normalize("NFC", word) for word in words.to_pylist()])


def _hash_codes(words: pa.Array) -> np.ndarray:
    encoded_words = words.view(pa.binary()).to_numpy(zero_copy_only=False).tolist()
    hashes = np.fromiter(map(xxh3_64_intdigest, encoded_words), np.uint64, len(encoded_words))
    return _into_hash_range(hashes)


def _into_hash_range(hashes: np.ndarray) -> np.ndarray:
    count = np.uint64(_HASH_COUNT)
    return hashes - hashes // count * count + np.uint64(_FIRST_HASH)  # `%` is far slower.


def _float_codes(column: pa.Array) -> np.ndarray:
    numbers = column.to_numpy(zero_copy_only=False)
    exact_below = 2.0 ** (np.finfo(numbers.dtype).nmant + 1)
    problem = "is too large for a float to hold exactly; store ids as integers or as text"
    raise_where(np.abs(numbers) >= exact_below, column, problem)
    is_integer = numbers == np.round(numbers)
    is_fraction = ~is_integer & ~np.isnan(numbers)
    codes = np.full(len(numbers), MISSING)
    codes[is_integer] = numbers[is_integer]
    if is_fraction.any():
        codes[is_fraction] = id_codes(column.filter(is_fraction).cast(pa.string()))
    return codes


_MAX_LISTED = 8


def class_codes(classes: Sequence[ClassLabel]) -> np.ndarray:
    return id_codes(pa.array(map(str, classes), pa.string()))


def class_positions(codes: np.ndarray, classes: Sequence[ClassLabel]) -> np.ndarray:
    """Return each code's position among the classes, or NaN if it is none of them."""
    known = class_codes(classes)
    order = np.argsort(known)
    positions = order[np.searchsorted(known[order], codes).clip(max=len(known) - 1)]
    return np.where(known[positions] == codes, positions, np.nan)


def canonical_label(code: int, text: str) -> ClassLabel:
    """Return a label as a number if that loses nothing of its text, as it would for 007."""
    if not is_hashed(np.array(code)):
        return int(code)
    with suppress(ValueError):
        number = float(text)
        if math.isfinite(number) and str(number) == text:
            return number
    return text


def sorted_labels(labels: Iterable[ClassLabel]) -> list[ClassLabel]:
    """Sort numbers by value, and put texts after them."""
    return sorted(labels, key=lambda label: (isinstance(label, str), label))


def lookalike_labels(classes: Iterable[ClassLabel]) -> list[list[str]]:
    """Group the texts that differ only in case, spaces, a letter's width or a final full stop."""
    groups: dict[str, list[str]] = {}
    for label in classes:
        if isinstance(label, str):
            words = unicodedata.normalize("NFKC", label).casefold().rstrip(".").split()
            groups.setdefault("".join(words), []).append(label)
    return [labels for labels in groups.values() if len(labels) > 1]


def labels_as_arrow(classes: Sequence[ClassLabel]) -> pa.Array:
    """Return integers, floats or text: the first of these that holds every label."""
    if not any(isinstance(label, str) for label in classes):
        with suppress(pa.ArrowInvalid):  # An integer may have more digits than a float.
            return pa.array(classes)
    return pa.array(map(str, classes), pa.string())


def describe_unknown_label(classes: Sequence[ClassLabel]) -> str:
    """Complete a sentence about a label that is none of the classes."""
    listed = ", ".join(f"{label!r:.30}" for label in classes[:_MAX_LISTED])
    if len(classes) > _MAX_LISTED:
        listed += ", ..."
    return f"is not one of the task's {len(classes):,} classes ({listed})"
