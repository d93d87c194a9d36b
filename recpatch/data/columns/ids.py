"""One 64-bit code for each id, however a file happens to store it.

A whole number of up to 18 digits is its own code, whether it is stored as 12, "12" or 12.0. Any
other text, such as "007", is hashed into a range that no such number reaches.
"""

import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64_intdigest

from recpatch.data.columns.validation import mask, raise_where

MISSING = np.iinfo(np.int64).min
_NUMBER_LIMIT = 10**18
_FIRST_HASH = 2**62
_HASH_COUNT = 2**62 - 1  # A ZCH table marks its free rows with 2^63 - 1.
_WHOLE_NUMBER = r"^(0|-?[1-9][0-9]{0,17})$"
_WHOLE_FLOAT = r"^(0|-?[1-9][0-9]*)[.,]0+$"
_ROUNDED = r"^\s*\d([.,]\d+E\+\d\d|\.\d+[eE]\+?(1[6-9]|[2-9]\d))\s*$"
# Truth values, and floats as Java and R write them. Hex ids such as 1e5 have no point or sign.
_RESPELT = r"^(True|TRUE|False|FALSE|-?\d(\.\d+[eE][-+]?|[eE][-+])\d\d?)$"
_TRUTH_WORDS = pa.array(["True", "TRUE", "False", "FALSE"])


def id_codes(column: pa.Array) -> np.ndarray:
    kind = column.type
    if pa.types.is_null(kind):
        return np.full(len(column), MISSING)
    if pa.types.is_floating(kind):
        return _float_codes(column)
    if pa.types.is_integer(kind):
        low, high = pc.min_max(column).as_py().values()
        if low is None or (low > -_NUMBER_LIMIT and high < _NUMBER_LIMIT):
            return column.cast(pa.int64()).fill_null(MISSING).to_numpy()
    if pa.types.is_nested(kind):
        raise_where(mask(column.is_valid()), column, "is not a single id")
        return np.full(len(column), MISSING)
    encoded = as_text(column).dictionary_encode()
    rows = encoded.indices.fill_null(len(encoded.dictionary)).to_numpy()
    codes, is_plain = _plain_codes(encoded.dictionary)
    if not is_plain.all():
        others, is_rounded = encoded.dictionary.filter(~is_plain[:-1]), np.zeros_like(is_plain)
        is_rounded[~is_plain] = mask(pc.match_substring_regex(others, _ROUNDED))
        problem = "is an id whose last digits a float or a spreadsheet has dropped"
        raise_where(is_rounded[rows], column, problem)
        codes[~is_plain] = _text_codes(others)
    return codes[rows]


def is_hashed(codes: np.ndarray) -> np.ndarray:
    return codes >= _FIRST_HASH


def crossed(codes: list[np.ndarray]) -> np.ndarray:
    """One code for each combination; MISSING where any part is."""
    mixed = np.zeros(len(codes[0]), np.uint64)
    for part in codes:
        mixed = splitmix64(splitmix64(mixed) ^ part.astype(np.uint64))
    combined = (mixed % np.uint64(_HASH_COUNT) + np.uint64(_FIRST_HASH)).astype(np.int64)
    return np.where((np.stack(codes) == MISSING).any(axis=0), MISSING, combined)


def as_text(column: pa.Array) -> pa.Array:
    try:
        return column.cast(pa.string())
    except pa.ArrowInvalid:  # Bytes that are not UTF-8, such as a UUID's.
        return pa.array([value and value.hex() for value in column.to_pylist()], pa.string())


def splitmix64(numbers: np.ndarray) -> np.ndarray:
    """SplitMix64's output function: unsigned numbers in which every bit depends on every other."""
    mixed = numbers.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    return mixed ^ (mixed >> np.uint64(31))


def _plain_codes(distinct: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Most ids are letters and digits alone, and need none of the patterns. MISSING comes last."""
    is_plain = mask(pc.and_not(pc.ascii_is_alnum(distinct), pc.is_in(distinct, _TRUTH_WORDS)))
    is_number, lengths = mask(pc.ascii_is_decimal(distinct)), pc.binary_length(distinct).to_numpy()
    is_number &= (lengths <= 18) & ((lengths == 1) | ~mask(pc.starts_with(distinct, "0")))
    codes, is_word = np.full(len(distinct) + 1, MISSING), is_plain & ~is_number
    codes[:-1][is_word] = _hashed(distinct.filter(is_word))
    codes[:-1][is_number] = distinct.filter(is_number).cast(pa.int64()).to_numpy()
    return codes, np.append(is_plain, True)


def _hashed(words: pa.Array) -> np.ndarray:
    texts = words.view(pa.binary()).to_numpy(zero_copy_only=False).tolist()
    hashes = np.fromiter(map(xxh3_64_intdigest, texts), np.uint64, len(texts))
    return hashes % np.uint64(_HASH_COUNT) + np.uint64(_FIRST_HASH)


def _text_codes(distinct: pa.Array) -> np.ndarray:
    texts = pc.replace_substring_regex(pc.utf8_trim_whitespace(distinct), _WHOLE_FLOAT, r"\1")
    if pc.any(is_respelt := pc.match_substring_regex(texts, _RESPELT)).as_py():
        plain = pa.array(map(_respelt, texts.filter(is_respelt).to_pylist()), pa.string())
        texts = pc.replace_with_mask(texts, is_respelt, plain)
    is_number = pc.match_substring_regex(texts, _WHOLE_NUMBER)
    is_word = pc.and_(pc.invert(is_number), pc.not_equal(texts, ""))
    codes = np.full(len(texts), MISSING)
    codes[is_number.to_numpy(False)] = texts.filter(is_number).cast(pa.int64()).to_numpy()
    codes[is_word.to_numpy(False)] = _hashed(_composed(texts.filter(is_word)))
    return codes


def _respelt(text: str) -> str:
    if text.isalpha():
        return text.lower()
    return str(int(float(text))) if float(text).is_integer() else text


def _composed(words: pa.Array) -> pa.Array:
    """An accent may be part of its letter or follow it, and macOS prefers the second."""
    if not pc.any(pc.invert(pc.string_is_ascii(words))).as_py():
        return words
    return pa.array([unicodedata.normalize("NFC", word) for word in words.to_pylist()])


def _float_codes(column: pa.Array) -> np.ndarray:
    numbers = column.to_numpy(zero_copy_only=False)
    exact_up_to = 2.0 ** (np.finfo(numbers.dtype).nmant + 1)
    problem = "is too large for a float to hold exactly; store ids as integers or as text"
    raise_where(np.abs(numbers) >= exact_up_to, column, problem)
    is_whole = numbers == np.round(numbers)
    is_fraction = ~is_whole & ~np.isnan(numbers)
    codes = np.full(len(numbers), MISSING)
    codes[is_whole] = numbers[is_whole]
    if is_fraction.any():
        codes[is_fraction] = id_codes(column.filter(is_fraction).cast(pa.string()))
    return codes
