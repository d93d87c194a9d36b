"""Give new labelled rows the past that a server would have had: the run's events, and their own."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from recpatch.data.merge import Merge
from recpatch.data.overlaps import Replayed, blocks_of_users, repeated_events
from recpatch.data.prepare.events import event_columns
from recpatch.data.spill import Spill
from recpatch.features.encoder import Encoder
from recpatch.features.events import CARRIED, CODES, INSTANTS, POSITIONS, Events
from recpatch.features.rows import Rows
from recpatch.read.ids import MISSING

log = logging.getLogger(__name__)

_NUMBERS, _USERS, _INSTANTS, _IS_TIMED = "\0numbers", "\0users", "\0instants", "\0is_timed"


@dataclass(frozen=True)
class Replay:
    events: Events
    # The sorted numbers of the good rows, and each one's past and time.
    numbers: np.ndarray
    spans: np.ndarray
    times: np.ndarray
    # Whether the rows are among the events.
    has_own: bool

    @classmethod
    def of(
        cls,
        encoder: Encoder,
        stored: Events,
        parts: Iterable[tuple[np.ndarray, Rows]],
        own: bool,
        disk: Spill,
    ) -> "Replay | None":
        """`parts` has all good rows, parsed, with their numbers. `own` makes events of them.

        Returns None if no row has a time.
        """
        history = encoder.layout.data.history
        assert history is not None
        converted = (_as_events(encoder, numbers, parsed) for numbers, parsed in parts)
        if (first := next(converted, None)) is None:
            return None
        rows = disk.rows(chain([first], converted))
        numbers, users, times, is_timed = (
            rows.matrices[key] for key in (_NUMBERS, _USERS, _INSTANTS, _IS_TIMED)
        )

        def blocks() -> Iterator[slice]:
            return disk.blocks(len(rows))

        if history.time and not own:
            spans = disk.array(stored.before(users[b], times[b]) for b in blocks())
            return cls(stored, numbers, spans, times, own)
        if untimed := len(rows) - np.count_nonzero(is_timed):
            log.warning(
                f"{untimed:,} rows have no {history.time}, so they see no "
                "other new rows, and none see them"
            )
        if untimed == len(rows):
            return None

        owners = disk.array(np.where(is_timed[b], users[b], MISSING) for b in blocks())
        kept = disk.array(_not_repeated(encoder, stored, rows, owners, disk))
        if not own:
            events, *_ = _merged(stored, kept, rows, owners[:0], times[:0], disk)
            spans = disk.array(events.before(users[b]) for b in blocks())
            return cls(events, numbers, spans, times, own)

        earliest = times.min(where=is_timed, initial=np.iinfo(np.int64).max)
        instants = disk.array(np.where(is_timed[b], times[b], earliest) for b in blocks())
        events, order, places = _merged(stored, kept, rows, owners, instants, disk)
        spans = disk.zeros((len(rows), 2), np.int64)
        for block in blocks():
            spans[order[block]] = events.before_each(places[block], encoder.layout.hides_ties)
        for block in blocks() if untimed else ():
            new = block.start + np.flatnonzero(~is_timed[block])
            spans[new] = events.before(users[new], instants[new])
        return cls(events, numbers, spans, instants, own)

    @property
    def own_rows(self) -> Rows:
        """Return all rows' times, and the past of those that are events."""
        spans = self.spans if self.has_own else self.spans[:0]
        return Rows({INSTANTS: self.times, "spans": spans}, {}, self.events)

    def add_to(self, rows: Rows, numbers: np.ndarray) -> Rows:
        """Give encoded rows with these numbers their past. A history that they bring stays."""
        places = np.searchsorted(self.numbers, numbers)
        added = {"spans": self.spans[places], INSTANTS: self.times[places]}
        events = self.events.with_given(rows.events.given if rows.events else {})
        return Rows(rows.matrices | added, rows.bags, events)


def _as_events(encoder: Encoder, numbers: np.ndarray, parsed: Rows) -> Rows:
    """Return every column that stored events may have, and what puts them in order."""
    layout, columns = encoder.layout, event_columns(encoder, parsed)
    users = parsed.matrices["users"][:, 0]
    if layout.keeps_only_events:
        users = np.where(parsed.matrices["is_event"][:, 0], users, MISSING)
    added = {
        _NUMBERS: numbers,
        _USERS: users,
        _INSTANTS: parsed.matrices["instants"],
        _IS_TIMED: ~np.isnan(parsed.matrices["times"][:, 0]),
        CARRIED: np.zeros(len(numbers), np.int8),
    }
    if layout.retrieval:
        added[POSITIONS] = encoder.catalogue.positions(columns.matrices[CODES])
    return Rows(columns.matrices | added, columns.bags)


def _not_repeated(
    encoder: Encoder, stored: Events, rows: Rows, owners: np.ndarray, disk: Spill
) -> Iterator[np.ndarray]:
    """Yield the positions of the stored events that no new row repeats, a few users at a time."""
    has_times = encoder.layout.data.history and encoder.layout.data.history.time
    times, codes = rows.matrices[_INSTANTS], rows.matrices[CODES]
    users, order = disk.sorted(owners)
    (_, nobodys), *blocks = blocks_of_users(users, stored)
    yield from (np.arange(block.start, block.stop) for block in disk.blocks(nobodys.stop))
    replayed = Replayed(encoder)
    for new, old in () if has_times else blocks:
        disk.on_progress()
        replayed.count(stored.part(old), users[new], codes[order[new]])
    for new, old in blocks:
        part, own = stored.part(old), order[new]
        if has_times:
            is_repeat = repeated_events(encoder, part, users[new], times[own], codes[own])
        else:
            is_repeat = replayed.flags(part, users[new], codes[own])
        yield old.start + np.flatnonzero(~is_repeat)


def _merged(
    stored: Events, kept: np.ndarray, rows: Rows, users: np.ndarray, times: np.ndarray, disk: Spill
) -> tuple[Events, np.ndarray, np.ndarray]:
    """Return the kept events with new rows among them, those rows in order, and their places."""
    users, times, order = disk.sorted(users, times)
    merge = Merge(users, times, disk, stored, kept)
    carried = rows.select([*stored.columns.matrices, *stored.columns.bags])
    columns = merge.columns(carried, order, stored.columns.take)
    as_stored = stored.stored or (None if stored.horizons is None else stored)
    events = replace(merge.events, columns=columns, trend=stored.trend, stored=as_stored)
    return events, order, merge.places
