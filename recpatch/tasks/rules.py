"""The simple rules that a retrieval model has to beat. They rank the catalogue by counting.

A rule scores a few items for each row, and the others follow in order of popularity. So a row
costs as much as its user's past, however large the catalogue is.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from recpatch.config.layout import Layout
from recpatch.data.batch import Batch
from recpatch.features.catalogue import Catalogue
from recpatch.features.events import CODES, INSTANTS, POSITIONS, Events
from recpatch.features.rows import Bags, Rows
from recpatch.features.statistics import is_among, sorted_distinct
from recpatch.read.ids import MISSING, positions_among

POPULAR, RECENT, OWN, COVISITED = "popular", "recently_popular", "own_items", "covisited"

# Half-lives, as shares of the time that the events span: a week and two months of a year's log.
_RECENT_HALF_LIFE = 1 / 50
_OWN_HALF_LIFE = 1 / 6
# Without times, the second is a number of the user's events.
_OWN_HALF_LIFE_IN_EVENTS = 20
# Two of a user's events are co-visited if they are at most this far apart.
_WINDOW = 5
_NEIGHBOURS = 40
# The neighbours of a user's last few events add up, each weighing this much of the next.
_LAST_EVENTS = 8
_DECAY = 0.6
# An item is its own neighbour too, with this much more of a share.
_OWN_SHARE = 0.125
# These bound the cost: the newest events that are counted, and that are read of one user.
_MAX_COUNTED = 1_000_000
_MAX_OWN = 10_000
# The rules count again once the log has grown by this factor.
_GROWTH = 1.5


class Ranking(NamedTuple):
    """Each row's answer's place, from 1 or infinite, and its best items, or -1."""

    places: np.ndarray
    best: np.ndarray


class _Scores(NamedTuple):
    """The scores of one query and item add up."""

    queries: np.ndarray
    items: np.ndarray
    values: np.ndarray


_NO_SCORES = _Scores(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0))


class Rules:
    """A rule reads a row's own past, and counts of all users' events before the set's first row.

    Those are renewed within a set that is spread over the log. Without times, they are of the
    events before each user's first row of the set.

    Args:
        layout: Of a retrieval task.
        catalogue: The items to rank.
        rows: The whole set's "spans" and events, if the run has any. New rows have INSTANTS too.
    """

    def __init__(self, layout: Layout, catalogue: Catalogue, rows: Rows) -> None:
        assert layout.retrieval is not None
        self._task = layout.retrieval
        self._catalogue = catalogue
        self._k = min(max(self._task.k), len(catalogue))
        self._popular = _Order(catalogue, catalogue.total_counts)
        self._events = rows.events
        self._has_times = bool(layout.data.history and layout.data.history.time)
        self.names = [POPULAR]
        if self._events is None:
            return
        self.names += [RECENT] * self._has_times + [OWN] * (not self._task.mask_seen) + [COVISITED]
        stored = self._events.columns.matrices
        self._items = stored.get(POSITIONS, stored[self._task.item])
        self._stops = np.asarray(rows.matrices["spans"])[:, 1]
        times = self._times_of(self._stops, rows.matrices.get(INSTANTS))
        self._cuts = _cuts(self._events, times)
        self._counts: dict[int, _Counts] = {}

    def rank(self, batch: Batch, answers: np.ndarray) -> dict[str, Ranking]:
        """Rank for each real row by each rule, and leave out what the model must."""
        count = batch.real_rows
        rankings = {
            name: Ranking(np.empty(count), np.empty((count, self._k), np.int64))
            for name in self.names
        }
        if not count:
            return rankings
        spans, periods = np.zeros((count, 2), np.int64), np.zeros(count, np.int64)
        if self._events is not None:
            spans = _real(batch, batch.spans)
            given = None if batch.instants is None else _real(batch, batch.instants)
            periods = np.searchsorted(self._cuts[1:], self._times_of(spans[:, 1], given), "right")
        left_out = [(of.items.cpu().numpy(), of.spans.cpu().numpy()) for of in batch.left_out]
        # The rows of one order share their query.
        identities = np.hstack([spans, *(of_rows for _, of_rows in left_out)])
        for period in np.unique(periods).tolist():
            (rows,) = np.where(periods == period)
            _, firsts, queries = np.unique(identities[rows], True, True, axis=0)
            firsts, queries = rows[firsts], queries.ravel()
            excluded = [Bags.from_spans(items, *of[firsts].T) for items, of in left_out]
            for name, order, scores in self._scores(spans[firsts], period):
                lists = _Lists(order, scores, excluded, len(firsts))
                rankings[name].places[rows] = lists.places(queries, answers[rows])
                rankings[name].best[rows] = lists.best(self._k)[queries]
        return rankings

    def are_repeats(self, batch: Batch) -> torch.Tensor | None:
        """Flag the real rows whose user has had their item before."""
        if self._events is None:
            return None
        if not batch.real_rows:
            return torch.zeros(0, dtype=torch.bool)
        codes = batch.users_and_items()[:, 1].cpu().numpy()
        spans, queries = np.unique(_real(batch, batch.spans), return_inverse=True, axis=0)
        starts, stops = spans.T
        past = Bags.from_spans(self._events.columns.matrices[CODES], starts, stops, _MAX_OWN)
        wanted, items = np.unique(codes, return_inverse=True)
        had = positions_among(wanted, past.values)
        pairs = (_owners(past) * len(wanted) + had)[had != MISSING]
        is_repeat = is_among(queries.ravel() * len(wanted) + items, pairs)
        return torch.from_numpy(is_repeat & (codes != MISSING))

    def _scores(self, spans: np.ndarray, period: int) -> Iterator[tuple[str, "_Order", _Scores]]:
        yield POPULAR, self._popular, _NO_SCORES
        if self._events is None:
            return
        if period not in self._counts:
            self._counts[period] = self._count(self._events, period)
        counts, (starts, stops) = self._counts[period], spans.T
        if RECENT in self.names:
            yield RECENT, counts.order, _NO_SCORES
        if OWN in self.names:
            past = Bags.of_ranges(starts, stops, _MAX_OWN)
            half_lives = _steps_back(past) / _OWN_HALF_LIFE_IN_EVENTS
            if self._has_times:
                lasts = self._times_of(stops - 1).repeat(past.lengths)
                half_lives = (lasts - self._times_of(past.values)) / (counts.span * _OWN_HALF_LIFE)
            yield (
                OWN,
                counts.order,
                _Scores(_owners(past), self._items[past.values], 0.5**half_lives),
            )
        last = Bags.from_spans(self._items, starts, stops, _LAST_EVENTS)
        (known,) = np.where(last.values != MISSING)
        near = counts.neighbours.take(last.values[known])
        of_events = known.repeat(near.lengths)
        values = near.weights * _DECAY ** _steps_back(last)[of_events]
        yield COVISITED, counts.order, _Scores(_owners(last)[of_events], near.values, values)

    def _times_of(self, places: np.ndarray, given: np.ndarray | None = None) -> np.ndarray:
        """A held-out row is itself an event, of the time at which its past stops."""
        assert self._events is not None
        if given is not None:
            return given
        return self._events.users_and_times(places.clip(0, self._events.count - 1))[1]

    def _count(self, events: Events, period: int) -> "_Counts":
        known = users = times = np.empty(0, np.int64)
        stops = None if self._has_times else np.append(np.sort(self._stops), events.count)
        for block in _blocks(events):
            places = np.arange(block.start, block.stop)
            of_users, of_times = events.users_and_times(block)
            if stops is None:
                is_known = of_times < self._cuts[period]
            else:  # They precede the user's first row.
                is_known = places < stops[np.searchsorted(stops, events.starts_of(of_users))]
            is_known &= (of_users != MISSING) & (self._items[block] != MISSING)
            if len(known) == _MAX_COUNTED:
                is_known &= of_times >= times.min()
            added = places[is_known], of_users[is_known], of_times[is_known]
            known, users, times = map(np.append, (known, users, times), added)
            if len(known) > _MAX_COUNTED:
                newest = np.sort(np.argsort(times, kind="stable")[-_MAX_COUNTED:])
                known, users, times = known[newest], users[newest], times[newest]
        ages = times.max(initial=events.times[0]).astype(float) - times if self._has_times else None
        return _Counts(self._catalogue, users, self._items[known], ages)


def _blocks(events: Events) -> Iterator[slice]:
    """The events may exceed the memory."""
    for start in range(0, events.count, _MAX_COUNTED):
        yield slice(start, min(start + _MAX_COUNTED, events.count))


def _cuts(events: Events, row_times: np.ndarray) -> np.ndarray:
    """Return the times at which the rules count all earlier events."""
    by_time = np.zeros(len(events.times), np.int64)
    for block in _blocks(events):
        np.add.at(by_time, events.indices(block)[1], 1)
    earlier = np.cumsum(by_time) - by_time
    cuts = [row_times.min(initial=np.iinfo(np.int64).max)]
    place = np.searchsorted(events.times, cuts[0])
    while place < len(earlier):
        place = np.searchsorted(earlier, _GROWTH * earlier[place], "right")
        cuts += list(events.times[place : place + 1])
    return np.array(cuts)


@dataclass(frozen=True)
class _Counts:
    """What the rules know of some events, which are sorted by user and time."""

    catalogue: Catalogue
    users: np.ndarray
    items: np.ndarray
    ages: np.ndarray | None

    @cached_property
    def span(self) -> float:
        assert self.ages is not None
        return float(self.ages.max(initial=1))

    @cached_property
    def order(self) -> "_Order":
        weights = None if self.ages is None else 0.5 ** (self.ages / self.span / _RECENT_HALF_LIFE)
        return _Order(self.catalogue, np.bincount(self.items, weights, len(self.catalogue)))

    @cached_property
    def neighbours(self) -> Bags:
        """Each item's most co-visited ones, with their shares of its pairs."""
        size, pairs, weights = len(self.catalogue), [], []
        for distance in range(1, _WINDOW + 1):
            (firsts,) = np.where(self.users[distance:] == self.users[:-distance])
            earlier, later = self.items[firsts], self.items[firsts + distance]
            pairs += [earlier * size + later, later * size + earlier]
            weights.append(np.full(2 * len(firsts), 2.0**-distance))
        pairs.append(np.arange(size) * (size + 1))
        weights.append(np.zeros(size))
        distinct, sums = _sums_by_key(np.concatenate(pairs), np.concatenate(weights))
        items, others = np.divmod(distinct, size)
        shares = sums / np.bincount(items, sums).clip(min=2.0**-_WINDOW)[items]
        shares[items == others] += _OWN_SHARE
        order = np.lexsort([-shares, items])
        ranked = Bags.from_lengths(np.bincount(items, minlength=size), others[order], shares[order])
        return ranked.where(_steps_in(ranked) < _NEIGHBOURS)


class _Order:
    """The available items, from the highest score down. A tie goes to the first."""

    def __init__(self, catalogue: Catalogue, scores: np.ndarray) -> None:
        items = np.argsort(-scores, kind="stable")
        self.items = items[catalogue.is_available[items]]
        # The last entry is for an unknown item.
        self._places = np.full(len(catalogue) + 1, -1)
        self._places[self.items] = np.arange(len(self.items))

    def keys(self, queries: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Number pairs by query and then in this order, or give -1 if the item is not in it."""
        places = self._places[np.where(items == MISSING, -1, items)]
        return np.where(places < 0, -1, queries * len(self.items) + places)


class _Lists:
    """Each query's list of all items: those that it scores, and then the others in an order."""

    def __init__(self, order: _Order, scores: _Scores, excluded: list[Bags], count: int) -> None:
        self._order = order
        self._size = size = max(1, len(order.items))
        pairs = (order.keys(_owners(of), of.values) for of in excluded)
        left_out = sorted_distinct(np.array([-1]), *pairs)
        keys, sums = _sums_by_key(order.keys(scores.queries, scores.items), scores.values)
        is_kept = positions_among(left_out, keys) == MISSING
        self._scored, sums = keys[is_kept], sums[is_kept]
        starts = np.arange(count + 1) * size
        by_score = np.lexsort([-sums, self._scored // size])
        self._first = Bags(np.searchsorted(self._scored, starts), self._scored[by_score] % size)
        self._scored_places = _steps_in(self._first)[np.argsort(by_score)]
        # The pairs that do not follow in the order.
        taken = sorted_distinct(self._scored, left_out, are_sorted=True)[1:]
        self._taken = Bags(np.searchsorted(taken, starts), taken)

    def places(self, queries: np.ndarray, items: np.ndarray) -> np.ndarray:
        keys, taken = self._order.keys(queries, items), self._taken
        taken_before = np.searchsorted(taken.values, keys) - taken.offsets[queries]
        places = self._first.lengths[queries] + keys % self._size - taken_before + 1.0
        places[(keys < 0) | (positions_among(taken.values, keys) != MISSING)] = np.inf
        among_scored = positions_among(self._scored, keys)
        is_scored = among_scored != MISSING
        places[is_scored] = self._scored_places[among_scored[is_scored]] + 1
        return places

    def best(self, k: int) -> np.ndarray:
        first, taken, size = self._first, self._taken, self._size
        # The nth free place is n, and one more for each taken one with at most n free before it.
        wanted = (np.arange(k) - first.lengths[:, None]).clip(0, size)
        keys = np.arange(len(wanted))[:, None] * size + wanted.clip(max=size - 1)
        skipped = np.searchsorted(taken.values - _steps_in(taken), keys, "right")
        places = wanted + skipped - taken.offsets[:-1, None]
        head = first.where(_steps_in(first) < k)
        places[_owners(head), _steps_in(head)] = head.values
        is_item = places < len(self._order.items)
        best = np.full(places.shape, -1)
        best[is_item] = self._order.items[places[is_item]]
        return best


def _sums_by_key(keys: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    distinct, of_values = np.unique(keys, return_inverse=True)
    return distinct, np.bincount(of_values, values, len(distinct))


def _owners(bags: Bags) -> np.ndarray:
    return np.arange(len(bags.lengths)).repeat(bags.lengths)


def _steps_in(bags: Bags) -> np.ndarray:
    """For each value, the number of those before it in its bag."""
    return np.arange(len(bags.values)) - bags.offsets[:-1].repeat(bags.lengths)


def _steps_back(bags: Bags) -> np.ndarray:
    return bags.lengths.repeat(bags.lengths) - 1 - _steps_in(bags)


def _real(batch: Batch, values: torch.Tensor | None) -> np.ndarray:
    assert values is not None
    return values[: batch.real_rows].cpu().numpy()
