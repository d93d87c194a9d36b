"""Points in time, from their usual spellings."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recpatch.data.bad_value import BadValue, is_text, refuse_where
from recpatch.data.numbers import read_numbers, without_missing_words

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
        return _from_numbers(read_numbers(column))
    except BadValue:
        if not is_text(column):
            raise
    return _from_text(column, day_first, local)


def _from_numbers(numbers: np.ndarray) -> np.ndarray:
    """Seconds, milli-, micro- or nanoseconds, whichever lands before the year 5138."""
    known = numbers[~np.isnan(numbers)].astype(np.int64)
    is_date = (known // 10**6 >= 19) & (known // 10**6 <= 20) & (known % 10**4 <= 1231)
    if len(known) and (is_date & (known % 100 <= 31) & (known % 100 > 0)).all():  # As 20240131.
        digits = pa.array(np.nan_to_num(numbers).astype(np.int64), mask=np.isnan(numbers)).cast(
            pa.string()
        )
        return _from_text(
            pc.replace_substring_regex(digits, "(....)(..)", r"\1-\2-", max_replacements=1),
            None,
            False,
        )
    scales = 1000.0 ** np.searchsorted([1e11, 1e14, 1e17], np.nan_to_num(np.abs(numbers)))
    return numbers / scales


def _from_text(column: pa.Array, day_first: bool | None, local: bool) -> np.ndarray:
    texts = pc.utf8_upper(without_missing_words(column))
    parts = _fields(texts, _YEAR_FIRST)
    unread = np.isnan(parts["year"]) & texts.is_valid().to_numpy(False)
    if unread.any():
        order = ("month", "day") if day_first is False else ("day", "month")
        others = _fields(texts, _DAY_AND_MONTH.format(*order))
        parts = {name: np.where(unread, others[name], values) for name, values in parts.items()}
        refuse_where(unread & np.isnan(parts["year"]), column, _NOT_A_TIME)
        if day_first is None:
            # Dots are only ever written with the day first.
            dotted = pc.match_substring_regex(texts, r"^\d+\.").fill_null(False).to_numpy(False)
            problem = "may have the day or the month first; set data.format.day_first"
            refuse_where(unread & ~dotted, column, problem)

    missing = np.isnan(parts["year"])
    year, month, day, hour, minute, second, half, sign, zone, zone_minute = (
        np.nan_to_num(parts[name]) for name in _FIELDS
    )
    months = ((year - 1970) * 12 + month - 1).astype(np.int64).astype("datetime64[M]")
    first, after = (months + np.arange(2)[:, None]).astype("datetime64[D]").astype(np.int64)
    fits = (month >= 1) & (month <= 12) & (day >= 1) & (day <= after - first)
    refuse_where(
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
