"""Count a row's earlier events by its user, its item or both, and tell the age of the newest.

Rows hold zeros in place of these features until they are batched. So a sampled negative gets the
counts of its own item, and a request those of its `recent` events too.
"""

from dataclasses import dataclass

import numpy as np

from recpatch.config.layout import Layout, columns_of
from recpatch.features.events import CODES, ITEM_CODES, NOW, RECENT, TIMES, given_spans
from recpatch.features.rows import Bags, Rows
from recpatch.read.ids import MISSING, positions_among
from recpatch.read.times import NO_TIME, seconds_of

# The events' decayed number for each row, and the age of the newest in seconds, or NaN.
_Found = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class _Tally:
    """Running sums over events that are sorted by item, so that a row costs two searches.

    Attributes:
        items: The sorted codes, or a single 0 for a count by the user alone.
        keys: Sorted. An event's index in `items` * `size` + its place, which is less than `size`.
        times: Each event's, in seconds.
        sums: The decayed number of the events of its owner and item, up to and with each event.
    """

    items: np.ndarray
    size: int
    keys: np.ndarray
    times: np.ndarray
    sums: np.ndarray
    rate: float

    @classmethod
    def of(
        cls,
        codes: np.ndarray,
        places: np.ndarray,
        owners: np.ndarray,
        times: np.ndarray,
        rate: float,
    ) -> "_Tally":
        """An owner's events have consecutive places, in the order of their times."""
        items, indices = np.unique(codes, return_inverse=True)
        size = int(places.max(initial=0)) + 1
        order = np.argsort(indices * size + places, kind="stable")
        indices, places, owners, times = (a[order] for a in (indices, places, owners, times))
        runs = np.cumsum((np.diff(indices, prepend=0) != 0) | (np.diff(owners, prepend=0) != 0))
        # Each round doubles the number of events that a sum covers.
        sums, step = np.ones(len(runs)), 1
        while (is_same := runs[step:] == runs[:-step]).any():
            sums[step:] += is_same * sums[:-step] * _decay(times[step:] - times[:-step], rate)
            step *= 2
        return cls(items, size, indices * size + places, times, sums, rate)

    def find(self, codes: np.ndarray, spans: np.ndarray, now: np.ndarray) -> _Found:
        """Each span of places begins with its owner's first."""
        if not len(self.keys):
            return np.zeros(len(codes)), np.full(len(codes), np.nan)
        indices = positions_among(self.items, codes)
        keys = indices.clip(min=0)[:, None] * self.size + spans.clip(max=self.size)
        starts, stops = np.searchsorted(self.keys, keys).T
        is_found = (stops > starts) & (indices != MISSING) & (codes != MISSING)
        ages = (now - self.times[stops - 1]).clip(min=0)
        counts = self.sums[stops - 1] * _decay(ages, self.rate)
        return counts * is_found, np.where(is_found, ages, np.nan)


def _decay(ages: np.ndarray, rate: float) -> np.ndarray:
    return np.exp2(-rate * ages.clip(min=0))


def with_tallies(layout: Layout, rows: Rows) -> Rows:
    """Fill in the features of type `count` and `since_last`, unless the rows have them already."""
    if ITEM_CODES not in rows.matrices or rows.events is None:
        return rows
    matrices = dict(rows.matrices)
    codes = matrices.pop(ITEM_CODES)[:, 0]
    numbers = matrices["numbers"] = matrices["numbers"].copy()
    for name, feature in layout.tally_features.items():
        by_user, by_item = layout.tallied_by(name)
        if by_user:
            found = _of_users(rows, name, codes if by_item else None, feature.decay_rate)
        else:
            found = _of_items(rows, name, codes, feature.decay_rate)
        numbers[:, columns_of(name, layout.number_columns)] = feature.numbers(*found)
    return Rows(matrices, rows.bags, rows.events)


def _of_users(rows: Rows, name: str, codes: np.ndarray | None, rate: float) -> _Found:
    events = rows.events
    assert events is not None
    if (tally := events.indexes.get((name, "tally"))) is None:
        columns = events.columns.matrices
        kept = np.flatnonzero(columns.get(name, np.ones(events.count)))
        owners, _ = events.indices(kept)
        times = columns[TIMES][kept] if TIMES in columns else np.zeros(len(kept))
        items = np.zeros_like(kept) if codes is None else columns[CODES][kept]
        tally = events.indexes[name, "tally"] = _Tally.of(items, kept, owners, times, rate)

    recent = events.given[RECENT].matrices if RECENT in events.given else None
    now, no_codes = np.zeros(len(rows)), np.zeros(len(rows), np.int64)
    if recent:
        of_rows = Bags.of_ranges(*rows.matrices[given_spans(RECENT)].T)
        owners, places = np.arange(len(rows)).repeat(of_rows.lengths), of_rows.values
        times = recent[TIMES][places] if TIMES in recent else np.zeros(len(owners))
    if NOW in rows.matrices:
        # A row without a time is as late as the latest stored event, or as its own latest.
        latest = np.full(len(rows), seconds_of(events.times[-1]))
        if recent:
            np.maximum.at(latest, owners, times)
        instants = rows.matrices[NOW][:, 0]
        now = np.where(instants == NO_TIME, latest, seconds_of(instants))
    counts, ages = tally.find(no_codes if codes is None else codes, rows.matrices["spans"], now)
    if recent:
        is_kept = recent[name][places] > 0 if name in recent else np.ones(len(owners), bool)
        if codes is not None:
            is_kept &= (recent[CODES][places] == codes[owners]) & (codes[owners] != MISSING)
        recent_ages = (now[owners] - times)[is_kept].clip(min=0)
        np.add.at(counts, owners[is_kept], _decay(recent_ages, rate))
        np.fmin.at(ages, owners[is_kept], recent_ages)
    return counts, ages


def _of_items(rows: Rows, name: str, codes: np.ndarray, rate: float) -> _Found:
    """After the training rows, the clock stands at the last of the events' `horizons`."""
    assert rows.events is not None
    events = rows.events.stored or rows.events
    if (tally := events.indexes.get((name, "tally"))) is None:
        columns = events.columns.matrices
        kept = np.flatnonzero(columns.get(name, np.ones(events.count)))
        _, places = events.indices(kept)
        times, owners = seconds_of(events.times[places]), np.zeros_like(kept)
        tally = _Tally.of(columns[CODES][kept], places, owners, times, rate)
        events.indexes[name, "tally"] = tally
    instants, horizons = rows.matrices[NOW][:, 0], events.horizons
    assert horizons is not None
    passed = np.searchsorted(horizons, instants, side="right")
    instants = np.where(passed > 0, horizons[passed - 1], instants)
    stops = np.searchsorted(events.times, instants)
    return tally.find(codes, np.column_stack([0 * stops, stops]), seconds_of(instants))
