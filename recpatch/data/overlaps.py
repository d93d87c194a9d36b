"""Find the stored events that new rows repeat, since the periods of files may overlap."""

from collections.abc import Iterator

import numpy as np

from recpatch.data import spill
from recpatch.features.encoder import Encoder
from recpatch.features.events import CODES, Events
from recpatch.features.statistics import is_among, sorted_distinct
from recpatch.read.ids import MISSING
from recpatch.read.times import seconds_of

# Times that differ by less than this share, about 1.5 microseconds today, may be the same.
_ROUNDING = 2.0**-50
# Without times, a shorter run of equal items may be chance.
_SURE_LENGTH = 3


def repeated_events(
    encoder: Encoder, events: Events, users: np.ndarray, times: np.ndarray, codes: np.ndarray
) -> np.ndarray:
    """Say which of a run's events are among new rows with these users, times and items."""
    history = encoder.layout.data.history
    assert history is not None
    old_codes, codes = _comparable_items(encoder, events, codes)
    is_repeat = np.zeros(events.count, bool)
    if history.time and len(times):
        # Most of a long history is older than every new row.
        first = int(times.min())
        earliest = np.searchsorted(events.times, first - int(2 * _ROUNDING * abs(first)) - 1)
        if len(late := np.flatnonzero(events.indices()[1] >= earliest)):
            old_users, old_times = events.users_and_times(late)
            old = seconds_of(old_times), old_codes[late], old_users
            is_repeat[late] = _has_twin(old, (seconds_of(times), codes, users))
    elif not history.time:
        old_users = events.users[events.indices()[0]]
        for start, items, new in _lists_of_shared_users(old_users, old_codes, users, codes):
            overlap = _overlap(items, new)
            is_repeat[start + overlap.start : start + overlap.stop] = True
    return is_repeat


class Replayed:
    """Without times: finds the stored events that do not precede the rows to be evaluated.

    Users do repeat an item, and dropping that event would tell of the answer. So a short overlap
    counts only if most users have one, as when the file is one of the run's own. `count` must
    therefore get all users, some whole ones at a time, before `flags` gets any.
    """

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        # The users with an overlap, less those without.
        self._majority = 0

    def count(self, events: Events, users: np.ndarray, codes: np.ndarray) -> None:
        self._majority += sum(1 if found else -1 for found, _ in self._find(events, users, codes))

    def flags(self, events: Events, users: np.ndarray, codes: np.ndarray) -> np.ndarray:
        is_replayed = np.zeros(events.count, bool)
        for found, stop in self._find(events, users, codes):
            is_sure = len(found) >= _SURE_LENGTH and found.stop == stop
            if found and (self._majority > 0 or is_sure):
                is_replayed[found.start : stop] = True
        return is_replayed

    def _find(
        self, events: Events, users: np.ndarray, codes: np.ndarray
    ) -> Iterator[tuple[range, int]]:
        """For each user that both have, yield the overlap, and where the user's events stop."""
        old_codes, codes = _comparable_items(self._encoder, events, codes)
        old_users = events.users_and_times()[0]
        for start, old, new in _lists_of_shared_users(old_users, old_codes, users, codes):
            found = _overlap(old, new)
            if not found and len(new) == 1 and len(old) > 1 and old[-2] == new[0]:
                found = range(len(old) - 2, len(old) - 1)  # An eval row, before the test row.
            yield range(start + found.start, start + found.stop), start + len(old)


def blocks_of_users(users: np.ndarray, events: Events) -> list[tuple[slice, slice]]:
    """Part sorted users and the events into the same few whole users. MISSING is first, alone."""
    size = spill.BLOCK_ROWS
    of_events = events.users_and_times(slice(None, None, size))[0]
    firsts = np.unique(np.concatenate([[MISSING], users[::size], of_events]).clip(MISSING + 1))
    new = [0, *np.searchsorted(users, firsts), len(users)]
    old = [0, *events.starts_of(firsts), events.count]
    return list(zip(map(slice, new, new[1:]), map(slice, old, old[1:]), strict=True))


def _comparable_items(
    encoder: Encoder, events: Events, codes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the old events' codes and the new. A table's row stands in for a lost code."""
    item, old = str(encoder.layout.event_item), events.columns.matrices[CODES]
    is_lost = old == MISSING
    if not is_lost.any():
        return old, codes
    # Rows are moved to the lowest numbers, where they cannot be taken for codes.
    old_rows = MISSING + 1 + events.columns.matrices[item].clip(-1)
    new_rows = MISSING + 1 + encoder.encode_ids(item, codes).clip(-1)
    is_kept = is_among(codes, old[~is_lost])
    return np.where(is_lost, old_rows, old), np.where(is_kept, codes, new_rows)


def _has_twin(old: tuple[np.ndarray, ...], new: tuple[np.ndarray, ...]) -> np.ndarray:
    """Say which old events have a new one of the same seconds, item and user.

    Each new event stands for one old at most. A time may have been rounded on its way.
    """
    old_count = len(old[0])
    seconds, codes, users = map(np.append, old, new)
    order = np.lexsort([seconds, codes, users])
    seconds, codes, users = seconds[order], codes[order], users[order]
    is_first = np.ones(len(order), bool)
    is_first[1:] = np.diff(seconds) > _ROUNDING * np.abs(seconds[1:])
    is_first[1:] |= (codes[1:] != codes[:-1]) | (users[1:] != users[:-1])
    groups, is_old = np.cumsum(is_first) - 1, order < old_count
    new_counts, old_groups = np.bincount(groups, weights=~is_old), groups[is_old]
    has_twin = np.empty(old_count, bool)
    has_twin[order[is_old]] = (
        np.arange(old_count) - np.searchsorted(old_groups, old_groups) < new_counts[old_groups]
    )
    return has_twin


def _lists_of_shared_users(
    old_users: np.ndarray, old_ids: np.ndarray, users: np.ndarray, ids: np.ndarray
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """For each user that both have, yield where the old items start, those, and the new ones."""
    order = np.argsort(users, kind="stable")
    users, ids = users[order], ids[order]
    distinct = sorted_distinct(users[users != MISSING])
    both = distinct[is_among(distinct, old_users)]
    bounds = [
        places
        for of in (old_users, users)
        for places in (of.searchsorted(both, "left"), of.searchsorted(both, "right"))
    ]
    for old_start, old_stop, start, stop in zip(*bounds, strict=True):
        yield old_start, old_ids[old_start:old_stop], ids[start:stop]


def _overlap(old: np.ndarray, new: np.ndarray) -> range:
    """Return the run of a user's old items that the new ones repeat."""
    # The files may hold all that came before, or a part that was the older run's too.
    if _find(old, new) is not None:
        return range(len(old))
    if len(new) > 1 and (first := _find(new, old)) is not None:
        return range(first, first + len(new))
    starts = (at for at in np.flatnonzero(old == new[0]).tolist() if len(old) - at <= len(new))
    first = next((at for at in starts if (old[at:] == new[: len(old) - at]).all()), len(old))
    return range(first, len(old))


def _find(part: np.ndarray, whole: np.ndarray) -> int | None:
    """Return the last place at which `whole` holds all of `part` in a row."""
    starts = np.flatnonzero(whole[: max(0, len(whole) - len(part) + 1)] == part[0])
    return next((at for at in starts[::-1] if (whole[at : at + len(part)] == part).all()), None)
