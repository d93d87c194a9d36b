"""What each user has done: the one answer to "what had this user done before this time"."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from recpatch.config.layout import Layout, columns_of
from recpatch.features.rows import Bags, Rows, arrays_under, concatenate_rows
from recpatch.features.trend import Trend
from recpatch.read.ids import MISSING, places_among

# The events' columns that are no feature's. No feature has these names. They are a stored format.
TIMES = "\0times"
# The times of `recent` events as they were given, with NaN for none.
SECONDS = "\0seconds"
# The code of each event's item, which a later run may know even if this one does not.
CODES = "\0codes"
# Its position in the catalogue, where that is not its encoded id.
POSITIONS = "\0positions"
# For an event that came from a warm start's run, one of these: it is only history, or in file
# order it is a target of the windows too.
CARRIED = "\0carried"
AS_HISTORY, AS_TARGET = 1, 2
# The matrix of new rows with their times, as in `Events.times`.
INSTANTS = "instants"
# The name in `Events.given` of the events that follow every history.
RECENT = "\0recent"
# The matrix of rows with each one's own instant, under `Layout.rows_keep_times`.
NOW = "now"
# That with the code of each one's item, until its counts are filled in.
ITEM_CODES = "item_codes"


def given_spans(name: str) -> str:
    """Name the matrix with each row's span in `Events.given[name]`, or -1 if it gives none."""
    return f"given/{name}"


@dataclass(frozen=True)
class Events:
    """All users' events, sorted by user and time. Events of one time keep their order.

    A row's past is therefore a span of them, which the row holds in its matrix "spans". `before`
    finds it, and `history` and `seen` read it. A time is one of `Times.instants`.

    Attributes:
        columns: What the events carry: a matrix or bags for each feature, by its name. Under the
            name of a history that has a `where`, they say which events it keeps.
        users: The distinct users, sorted. Events of the user MISSING are nobody's past.
        times: The distinct times, sorted.
        keys: Of each event, its index in `users` * (len(times) + 1) + its index in `times`.
        given: The events that new rows have brought along: whole histories by name, and RECENT.
        trend: The items' counts, for a task with `trend`. New rows add nothing to them.
        horizons: For counts by the item: the instants just after the training rows, at which a
            held-out period starts, and just after all events. A server's counts stand at one.
        stored: The events as a run stores them, if these are others, such as with a new file's.
        indexes: By feature and purpose, what is worked out of the events on first use.
    """

    columns: Rows
    users: np.ndarray
    times: np.ndarray
    keys: np.ndarray
    given: dict[str, Rows] = field(default_factory=dict)
    trend: Trend | None = None
    horizons: np.ndarray | None = None
    stored: "Events | None" = None
    indexes: dict[tuple[str, str], Any] = field(default_factory=dict)

    @property
    def count(self) -> int:
        return len(self.keys)

    def indices(self, events: slice | np.ndarray = slice(None)) -> tuple[np.ndarray, np.ndarray]:
        """Return the events' indices in `users`, and in `times`."""
        keys, span = self.keys[events], len(self.times) + 1
        of_users = keys // span  # This is vectorized, and `divmod` is not.
        return of_users, keys - of_users * span

    def users_and_times(
        self, events: slice | np.ndarray = slice(None)
    ) -> tuple[np.ndarray, np.ndarray]:
        of_users, of_times = self.indices(events)
        return self.users[of_users], self.times[of_times]

    def starts_of(self, users: np.ndarray) -> np.ndarray:
        """Return where each user's events start, or would."""
        return np.searchsorted(
            self.keys, np.searchsorted(self.users, users) * (len(self.times) + 1)
        )

    # Changed copies.

    def part(self, events: slice) -> "Events":
        """It shares `users` and `times`, so it costs only its own size."""
        return Events(self.columns.part(events), self.users, self.times, self.keys[events])

    def with_columns(self, columns: Rows) -> "Events":
        return replace(self, columns=columns, indexes={})

    def with_given(self, given: dict[str, Rows]) -> "Events":
        return replace(self, given=given)

    # Finding a past.

    def before(self, users: np.ndarray, times: np.ndarray | None = None) -> np.ndarray:
        """Return [rows, 2]: the start and the stop of each user's events strictly before a time.

        A missing time takes all of the user's events.
        """
        if not self.count:
            return np.zeros((len(users), 2), np.int64)
        user_indices = places_among(self.users, users).clip(max=len(self.users) - 1)
        first_keys = user_indices * (len(self.times) + 1)
        earlier = len(self.times) if times is None else places_among(self.times, times)
        keys = np.stack([first_keys, first_keys + earlier], axis=1)
        is_known = (self.users[user_indices] == users) & (users != MISSING)
        return np.where(is_known[:, None], places_among(self.keys, keys.ravel()).reshape(-1, 2), 0)

    def before_each(self, places: np.ndarray, hides_ties: bool) -> np.ndarray:
        """Return `before` for some events. Unless ties are hidden, one sees all that precede it."""
        of_users, _ = self.indices(places)
        starts = np.searchsorted(self.keys, of_users * (len(self.times) + 1))
        stops = np.searchsorted(self.keys, self.keys[places]) if hides_ties else places
        is_nobodys = self.users[of_users] == MISSING
        return np.where(is_nobodys[:, None], places[:, None], np.stack([starts, stops], axis=1))

    # Reading a past.

    def history(
        self, rows: Rows, name: str, columns: list[str], limit: int
    ) -> tuple[np.ndarray, Rows]:
        """Return each row's number of events, and these columns of the newest `limit` of them."""
        if name in self.columns.matrices and (name, "kept") not in self.indexes:
            self.indexes[name, "kept"] = np.flatnonzero(self.columns.matrices[name])
        positions = _newest(rows.matrices["spans"], self.indexes.get((name, "kept")), limit)
        events = self.columns.select(columns).take(positions.values)
        chosen = Bags(positions.offsets, np.arange(len(events)))
        sources = [source for source in (name, RECENT) if source in self.given]
        for source in sources:
            given, spans = self.given[source], rows.matrices[given_spans(source)]
            kept = np.flatnonzero(given.matrices[name]) if name in given.matrices else None
            positions = _newest(spans, kept, limit)
            added = Bags(positions.offsets, len(events) + np.arange(len(positions.values)))
            events = concatenate_rows([events, given.select(columns).take(positions.values)])
            if source == RECENT:
                chosen = chosen.followed_by(added).newest(limit)
            else:
                chosen = chosen.replace_rows(spans[:, 0] >= 0, added)
        return chosen.lengths, events.take(chosen.values) if sources else events

    def seen(self, rows: Rows, item: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the distinct items that each row's user has seen, stored or given.

        Each entry has positions in the catalogue, and [rows, 2] spans of them, which the rows of
        one user share.
        """
        stored = self.columns.matrices
        sources = [(stored.get(POSITIONS, stored[item]), rows.matrices["spans"])]
        for name, events in self.given.items():
            if POSITIONS in events.matrices:
                sources.append((events.matrices[POSITIONS], rows.matrices[given_spans(name)]))
        for items, spans in sources:
            firsts = _first_occurrences(items, *spans.T)
            yield items[firsts], np.searchsorted(firsts, spans)

    # The names of the arrays are a stored format.

    def to_arrays(self) -> dict[str, np.ndarray]:
        bags = Rows({}, self.columns.bags).to_arrays()
        return {
            "history/users": self.users,
            "history/instants": self.times,
            "history/events": self.keys,
            **{f"timeline/{name}": values for name, values in self.columns.matrices.items()},
            **{f"timeline_bags/{key}": array for key, array in bags.items()},
            **(self.trend.to_arrays() if self.trend else {}),
            **({} if self.horizons is None else {"history/horizons": self.horizons}),
        }

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> "Events | None":
        """Return None if the arrays hold no events. Other arrays are passed over."""
        if "history/users" not in arrays:
            return None
        bags = Rows.from_arrays(arrays_under("timeline_bags", arrays)).bags
        return cls(
            Rows(arrays_under("timeline", arrays), bags),
            arrays["history/users"],
            arrays["history/instants"],
            arrays["history/events"],
            trend=Trend.from_arrays(arrays),
            horizons=arrays.get("history/horizons"),
        )


def _newest(spans: np.ndarray, kept: np.ndarray | None, limit: int) -> Bags:
    """Return the last `limit` positions of each span, among those that are `kept`."""
    if kept is None:
        return Bags.of_ranges(spans[:, 0], spans[:, 1], limit)
    starts, stops = np.searchsorted(kept, spans.T)
    return Bags.from_spans(kept, starts, stops, limit)


def _first_occurrences(ids: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Return the sorted positions at which a user has an id for the first time.

    Each user's events are read once, however many of the spans are theirs.
    """
    user_starts, users = np.unique(starts, return_inverse=True)
    user_stops = user_starts.copy()
    np.maximum.at(user_stops, users, stops)
    events = Bags.of_ranges(user_starts, user_stops)
    event_users = np.arange(len(user_starts)).repeat(events.lengths)
    event_ids = ids[events.values]
    order = np.lexsort([event_ids, event_users])
    event_users, event_ids = event_users[order], event_ids[order]
    is_first = event_ids != MISSING
    is_first[1:] &= (event_ids[1:] != event_ids[:-1]) | (event_users[1:] != event_users[:-1])
    return np.sort(events.values[order[is_first]])


def item_codes(layout: Layout, parsed: Rows) -> dict[str, np.ndarray]:
    """Return the matrix ITEM_CODES if it is needed. Counts are also of items that no table has."""
    if not layout.tally_features:
        return {}
    column = layout.single_id_features.index(str(layout.event_item))
    return {ITEM_CODES: parsed.matrices["ids"][:, column][:, None].copy()}


def by_feature(layout: Layout, rows: Rows, names: list[str]) -> Rows:
    """Return some features of rows in the form of events: each under its own name."""
    single_ids, number_columns = layout.single_id_features, layout.number_columns
    matrices = {}
    for name in names:
        if name in single_ids:
            matrices[name] = rows.matrices["ids"][:, single_ids.index(name)]
        elif name in number_columns:
            matrices[name] = rows.matrices["numbers"][:, columns_of(name, number_columns)]
    return Rows(matrices, {name: rows.bags[name] for name in names if name in rows.bags})
