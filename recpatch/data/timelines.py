"""Cut each row's history out of all users' events."""

from dataclasses import dataclass, field

import numpy as np

from recpatch.config.root import Config, columns_of
from recpatch.data.columns.ids import MISSING
from recpatch.data.rows import Bags, Rows, concatenate_rows

# The matrix of the events' times. No feature has this name. It is a stored format.
TIMES = "\0times"


def given_spans(history: str) -> str:
    """Name the matrix with each row's span in `Timelines.given`, or -1 if it brings no history."""
    return f"given/{history}"


@dataclass(frozen=True)
class Timelines:
    """The events that rows' histories are made of.

    Events are `Rows` with a matrix or bags for each feature, by its name. Under the name of a
    history that has a `where`, `stored` says which of them it keeps.

    Attributes:
        stored: All sets' rows, sorted by user and time. A row's "spans" point into these.
        given: By history, the events that some new rows have brought along.
    """

    stored: Rows
    given: dict[str, Rows] = field(default_factory=dict)
    # By history with a `where`, the positions of its events. It is filled on first use.
    kept: dict[str, np.ndarray] = field(default_factory=dict)

    def history(
        self, rows: Rows, name: str, columns: list[str], limit: int
    ) -> tuple[np.ndarray, Rows]:
        """Return each row's number of events, and these columns of the newest `limit` of them."""
        starts, stops = rows.matrices["spans"].T
        if name in self.stored.matrices:
            if name not in self.kept:
                self.kept[name] = np.flatnonzero(self.stored.matrices[name])
            kept = self.kept[name]
            starts, stops = np.searchsorted(kept, [starts, stops])
            positions = Bags.from_spans(kept, starts, stops, limit)
        else:
            positions = Bags.of_ranges(starts, stops, limit)
        events = self.stored.select(columns).take(positions.values)
        if name not in self.given:
            return positions.lengths, events

        starts, stops = rows.matrices[given_spans(name)].T
        given = Bags.of_ranges(starts, stops, limit)
        both = concatenate_rows([events, self.given[name].select(columns).take(given.values)])
        of_stored = Bags(positions.offsets, np.arange(len(events)))
        of_given = Bags(given.offsets, np.arange(len(events), len(both)))
        chosen = of_stored.replace_rows(starts >= 0, of_given)
        return chosen.lengths, both.take(chosen.values)

    def seen(self, rows: Rows, feature: str, history: str | None) -> tuple[np.ndarray, np.ndarray]:
        """Return ids, and [rows, 2] spans of them: each row's distinct earlier ids.

        The rows of one user share theirs. A row that brings its own `history` has the ids of that.
        """
        stored, spans = self.stored.matrices[feature], rows.matrices["spans"]
        firsts = _first_occurrences(stored, *spans.T)
        ids, spans = stored[firsts], np.searchsorted(firsts, spans)
        if history not in self.given:
            return ids, spans
        given = rows.matrices[given_spans(history)]
        listed = Bags.from_spans(self.given[history].matrices[feature], *given.T)
        listed = listed.where(listed.values != MISSING)
        listed_spans = len(ids) + np.stack([listed.offsets[:-1], listed.offsets[1:]], axis=1)
        return np.append(ids, listed.values), np.where(given >= 0, listed_spans, spans)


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


def by_feature(config: Config, rows: Rows, names: list[str]) -> Rows:
    """Return some features of rows in the form of events: each under its own name."""
    single_ids, number_columns = config.single_id_features, config.number_columns
    matrices = {}
    for name in names:
        if name in single_ids:
            matrices[name] = rows.matrices["ids"][:, single_ids.index(name)]
        elif name in number_columns:
            matrices[name] = rows.matrices["numbers"][:, columns_of(name, number_columns)]
    return Rows(matrices, {name: rows.bags[name] for name in names if name in rows.bags})
