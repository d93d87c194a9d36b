"""Points in time, from their usual spellings."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recpatch.data.columns.numbers import read_numbers, without_missing_words
from recpatch.data.columns.validation import BadValue, is_text, mask, raise_where

_YEAR_FIRST = r"^(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)"
_DAY_AND_MONTH = r"^(?P<{}>\d\d?)[-/.](?P<{}>\d\d?)[-/.](?P<year>\d{{4}})"
_CLOCK = (
    r"(?:(?:T|,? +)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:[.,]\d+)?))?)?"
    r" ?(?P<half>AM|PM)? ?(?:Z|UTC|GMT)?(?:(?P<sign>[-+])(?P<zone>\d\d):?(?P<zone_minute>\d\d)?)?$"
)
_FIELDS = (
    "year",
    "month",
    "day",
    "hour",
    "minute",
    "second",
    "half",
    "sign",
    "zone",
    "zone_minute",
)
_DIGITS = r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])"
_NOT_A_TIME = "is not a time such as 2024-01-31 18:30:00, or a number of seconds since 1970"


def read_times(
    column: pa.Array, day_first: bool | None = None, *, local: bool = False
) -> np.ndarray:
    """Seconds since 1970, or NaN. With `local` they are on the clock of the value's own zone."""
    kind = column.type
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        if local and getattr(kind, "tz", None):
            column = pc.local_timestamp(column)
        stamps = column.cast(pa.timestamp("us", getattr(column.type, "tz", None)), safe=False)
        return stamps.cast(pa.int64()).cast(pa.float64(), safe=False).to_numpy(False) / 1e6
    try:
        numbers = read_numbers(column)
    except BadValue:
        if not is_text(column):
            raise
        return _from_text(column, day_first, local)
    return _from_numbers(numbers, column, local)


def _from_numbers(numbers: np.ndarray, column: pa.Array, local: bool) -> np.ndarray:
    """Digits such as 20240131, or seconds, milli-, micro- or nanoseconds since 1970."""
    digits = pa.array(np.nan_to_num(numbers).clip(0, 1e15).astype(np.int64)).cast(pa.string())
    is_date = mask(pc.match_substring_regex(digits, f"^{_DIGITS}(\\d{{4}}|\\d{{6}})?$"))
    # Every reading puts rows in the same order, so only one that needs the clock can be wrong.
    if local:
        is_early = (numbers != 0) & (np.abs(numbers) < 1e8) & ~is_date
        has_hour = mask(pc.match_substring_regex(digits, f"^{_DIGITS}([01]\\d|2[0-3])$"))
        problem = "may be a count of days or of seconds, or digits of a date; write it as a date"
        raise_where(is_early | has_hour, column, problem)
    elif not (is_date | (np.nan_to_num(numbers) == 0)).all():
        is_date[:] = False
    seconds = numbers / 1000.0 ** np.searchsorted(
        [1e11, 1e14, 1e17], np.nan_to_num(np.abs(numbers))
    )
    if is_date.any():
        padded = pc.utf8_rpad(pc.if_else(is_date, digits, None), 14, "0")
        texts = pc.replace_substring_regex(
            padded, "^(....)(..)(..)(..)(..)", r"\1-\2-\3 \4:\5:", max_replacements=1
        )
        seconds = np.where(is_date, _from_text(texts, None, local), seconds)
    return seconds


def _from_text(column: pa.Array, day_first: bool | None, local: bool) -> np.ndarray:
    texts = pc.utf8_upper(without_missing_words(column))
    parts = _fields(texts, _YEAR_FIRST)
    unread = np.isnan(parts["year"]) & texts.is_valid().to_numpy(False)
    if unread.any():
        order = ("month", "day") if day_first is False else ("day", "month")
        others = _fields(texts, _DAY_AND_MONTH.format(*order))
        parts = {name: np.where(unread, others[name], values) for name, values in parts.items()}
        raise_where(unread & np.isnan(parts["year"]), column, _NOT_A_TIME)
        if day_first is None:
            # Dots are only ever written with the day first.
            dotted = pc.match_substring_regex(texts, r"^\d+\.").fill_null(False).to_numpy(False)
            problem = "may have the day or the month first; set format.day_first"
            raise_where(unread & ~dotted, column, problem)

    missing = np.isnan(parts["year"])
    year, month, day, hour, minute, second, half, sign, zone, zone_minute = (
        np.nan_to_num(parts[name]) for name in _FIELDS
    )
    months = ((year - 1970) * 12 + month - 1).astype(np.int64).astype("datetime64[M]")
    first, after = (months + np.arange(2)[:, None]).astype("datetime64[D]").astype(np.int64)
    fits = (month >= 1) & (month <= 12) & (day >= 1) & (day <= after - first)
    raise_where(
        ~missing & ~(fits & (hour < 24) & (minute < 60) & (second < 61)), column, _NOT_A_TIME
    )
    hour = np.where(half == 0, hour, hour % 12 + 12 * (half == 2))
    seconds = (first + day - 1) * 86_400 + hour * 3600 + minute * 60 + second
    offset = 0 if local else sign * (zone * 3600 + zone_minute * 60)
    return np.where(missing, np.nan, seconds - offset)


def _fields(texts: pa.Array, date: str) -> dict[str, np.ndarray]:
    found = pc.extract_regex(texts, date + _CLOCK)
    numbers = {}
    for field, text in zip(found.type, found.flatten(), strict=True):
        for spelling, number in {
            "half": [("AM", "1"), ("PM", "2")],
            "sign": [("-", "-1"), ("+", "1")],
            "second": [(",", ".")],
        }.get(field.name, []):
            text = pc.replace_substring(text, spelling, number)
        numbers[field.name] = (
            pc.if_else(pc.equal(text, ""), None, text).cast(pa.float64()).to_numpy(False)
        )
    return numbers
