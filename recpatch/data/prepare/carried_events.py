"""Carry on the events of a warm start's run."""

import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from recpatch.config.layout import IS_TARGET, Layout
from recpatch.data import spill
from recpatch.data.overlaps import blocks_of_users, repeated_events
from recpatch.features.encoder import Encoder, EncoderWarmStart
from recpatch.features.events import AS_HISTORY, CARRIED, CODES, TIMES, Events
from recpatch.features.rows import Bags, Rows
from recpatch.read.ids import MISSING
from recpatch.read.table import folded
from recpatch.read.times import seconds_of

log = logging.getLogger(__name__)


@dataclass
class Carrier:
    """Chooses among the older run's `events` and encodes them anew, a part at a time."""

    layout: Layout
    start: EncoderWarmStart
    events: Events
    _counts: Counter[str] = field(default_factory=Counter)
    _has_warned: bool = False

    @classmethod
    def of(cls, layout: Layout, start: EncoderWarmStart) -> "Carrier | None":
        events = _events_of_older_run(layout, start)
        return cls(layout, start, events) if events else None

    def kept(
        self, users: np.ndarray, times: np.ndarray, codes: np.ndarray, numbers: np.ndarray
    ) -> Iterator[np.ndarray]:
        """Yield the positions of the events that go on. The new rows are sorted by user and time.

        Each has the item `codes[numbers]`.
        """
        (rows, stored), *of_users = blocks_of_users(users, self.events)
        for new, old in [*self._blocks_without_user(times[rows], stored.stop), *of_users]:
            events = self.events.part(old)
            if self.start.is_resumed:  # These are its own events, and it chose when it began.
                kept = np.flatnonzero(events.columns.matrices.get(CARRIED, []))
            else:
                kept = self._choose(events, users[new], times[new], codes[numbers[new]])
            self._counts.update(events=len(kept))
            yield old.start + kept

    def _blocks_without_user(self, times: np.ndarray, count: int) -> Iterator[tuple[slice, slice]]:
        """These may be most of a log, so they come by period. Only counts by the item use them."""
        if not (count and self.layout.counts_by_item):
            return
        older, size = self.events, spill.BLOCK_ROWS
        firsts = np.union1d(times[::size], older.users_and_times(slice(0, count, size))[1])
        starts = np.searchsorted(times, firsts)
        old_starts = np.searchsorted(older.keys, np.searchsorted(older.times, firsts))
        bounds = pairwise([*starts, len(times)]), pairwise([*old_starts, count])
        for new, old in zip(*bounds, strict=True):
            yield slice(*new), slice(*old)

    def _choose(
        self, events: Events, users: np.ndarray, times: np.ndarray, codes: np.ndarray
    ) -> np.ndarray:
        """Drop the events that the new rows have too, and each user's oldest beyond the bound."""
        assert self.layout.data.history is not None
        limit = self.layout.data.history.carried_limit
        once = np.flatnonzero(~repeated_events(self.start.encoder, events, users, times, codes))
        owners, _ = events.indices(once)
        if len(once) and events.users[owners[0]] == MISSING:  # Each may be of another person.
            kept = once if limit else once[:0]
        else:
            is_kept = np.ones(len(once), bool)
            is_kept[: len(owners[limit:])] = owners[limit:] != owners[: len(owners[limit:])]
            kept = once[is_kept]
            self._counts.update(users=int(np.count_nonzero(np.diff(owners[is_kept], prepend=-1))))
        self._counts.update(repeats=events.count - len(once), too_old=len(once) - len(kept))
        return kept

    def tell(self) -> None:
        if self.start.is_resumed:
            return
        counts = self._counts
        note = f"the histories go on from {counts['events']:,} earlier events"
        note += f" of {counts['users']:,} users"
        if counts["repeats"]:
            note += f"; {counts['repeats']:,} more are in the new files too, and count once"
        if counts["too_old"]:
            note += f"; {counts['too_old']:,} are dropped, by data.history.max_carried"
        log.warning(note)

    def reencoded(self, encoder: Encoder, like: Rows, kept: np.ndarray) -> Rows:
        """Return the columns of the events at these positions."""
        old = self.events
        events = Events(old.columns.take(kept), old.users, old.times, old.keys[kept])
        if not self.start.is_resumed or CARRIED not in events.columns.matrices:
            events.columns.matrices[CARRIED] = np.full(events.count, AS_HISTORY, np.int8)
        warns, self._has_warned = not self._has_warned, True
        return _Reencoder(self.start.encoder, events, encoder).columns(like, warns)


def _events_of_older_run(layout: Layout, start: EncoderWarmStart) -> Events | None:
    item, history, old = layout.event_item, layout.data.history, start.encoder.layout
    if not (item and history):
        return None
    events = Events.from_arrays(start.context)
    if not (old.data.history and old.event_item):
        if not start.is_resumed:
            log.warning("the histories start anew, since the older run kept none")
        return None
    if events is None:
        reason = "the checkpoint is not in its run's folder, which holds them"
    elif old.event_item != item:
        reason = f"they are of {old.event_item}"
    elif folded(old.data.history.user) != folded(history.user):
        reason = f"they are by {old.data.history.user}"
    elif bool(old.data.history.time) != bool(history.time):
        reason = "only one of the runs has data.history.time"
    else:
        return events
    if start.is_resumed or not history.carried_limit:
        return None
    problem = f"the older run's histories cannot be carried on, since {reason}"
    remedy = "to start them anew, set data.history.max_carried: 0"
    raise layout.error(("train", "warm_start"), f"{problem}; {remedy}")


class _Reencoder:
    """Gives an older run's events the columns that a new encoder would have made of their rows."""

    def __init__(self, older: Encoder, events: Events, encoder: Encoder) -> None:
        self._older = older
        self._events = events
        self._encoder = encoder
        self._features = encoder.reencoded(older, events.columns)

    def columns(self, like: Rows, warns: bool) -> Rows:
        layout, count = self._encoder.layout, self._events.count
        matrices, bags, lacking = {}, {}, []
        for name, new in like.matrices.items():
            values = self._matrix(name)
            if values is None:
                lacking.append(name)
                values = np.full((count, *new.shape[1:]), MISSING if new.dtype == np.int64 else 0)
            matrices[name] = values.astype(new.dtype, copy=False)
        for name, new_bags in like.bags.items():
            if name in self._features.bags:
                bags[name] = self._features.bags[name]
            else:
                lacking.append(name)
                empty = new_bags.take(np.arange(0))
                bags[name] = Bags(np.zeros(count + 1, np.int64), empty.values, empty.weights)
        for name in lacking if warns else ():
            if name == IS_TARGET:
                log.warning("the task has a new where, so no earlier event counts as a target")
            elif name in layout.history_filters:
                log.warning("%s has a new where, and so none of the earlier events", name)
            elif name in layout.features:
                log.warning("the earlier events lack %s, which is new or has changed", name)
        return Rows(matrices, bags)

    def _matrix(self, name: str) -> np.ndarray | None:
        encoder = self._encoder
        layout, old_layout, old = encoder.layout, self._older.layout, self._events.columns.matrices
        item = str(layout.event_item)
        if name == TIMES:
            return seconds_of(self._events.users_and_times()[1])
        if name in (CARRIED, CODES):
            return old.get(name)
        if name in layout.history_filters:
            where = layout.history_filters[name]
            same = [other for other, of in old_layout.history_filters.items() if of == where]
            return old[same[0]] if same else None
        if name == item:
            # Some were unknown to the older run. Where it had no code, a hashed id may still hold.
            ids = np.array(self._features.matrices.get(name, np.full(len(old[CODES]), MISSING)))
            is_computed = layout.table_owner(name).lookup == "computed"  # It may be fitted anew.
            stale = np.flatnonzero(((ids == MISSING) | is_computed) & (old[CODES] != MISSING))
            ids[stale] = encoder.encode_ids(name, old[CODES][stale])
            return ids
        return self._features.matrices.get(name)
