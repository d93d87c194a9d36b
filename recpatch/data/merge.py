"""Put new events among stored ones, which are in order already, and so are only copied."""

from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np

from recpatch.data import spill
from recpatch.data.spill import Arrays, Spill
from recpatch.features.events import Events
from recpatch.features.rows import Rows, concatenate_rows

_NOTHING = np.empty(0, np.int64)
_NO_EVENTS = Events(Rows({}, {}), _NOTHING, _NOTHING, _NOTHING)


class Merge:
    """A new event follows the stored ones of the same user and time.

    Attributes:
        events: All of them, as yet without columns.
        places: Where each new event is among those.
    """

    def __init__(
        self,
        users: np.ndarray,
        times: np.ndarray,
        disk: Spill,
        stored: Events = _NO_EVENTS,
        kept: np.ndarray = _NOTHING,
    ) -> None:
        """The new events are sorted by user and time. `kept` are sorted positions in `stored`."""
        self._disk, self._kept = disk, kept
        used_users, used_times = _used(stored, kept, disk)
        all_users, user_places = _union(stored.users, used_users, users, disk)
        times, by_time = disk.sorted(times)
        all_times, time_places = _union(stored.times, used_times, times, disk)
        span = len(all_times) + 1
        new = disk.zeros(users.shape, np.int64)
        for block in disk.blocks(len(new)):
            new[block] += np.searchsorted(all_users, users[block]) * span
            new[by_time[block]] += np.searchsorted(all_times, times[block])

        def old_keys(block: slice) -> np.ndarray:
            of_users, of_times = stored.indices(kept[block])
            return user_places[of_users] * span + time_places[of_times]

        old = disk.array(map(old_keys, disk.blocks(len(kept))))
        self.places = disk.array(
            np.arange(block.start, block.stop) + np.searchsorted(old, new[block], "right")
            for block in disk.blocks(len(new))
        )
        keys = disk.array(np.append(old[a], new[b])[order] for a, b, order in self._blocks())
        self.events = Events(Rows({}, {}), all_users, all_times, keys)

    def columns(
        self, rows: Rows, numbers: np.ndarray, of_stored: Callable[[np.ndarray], Rows]
    ) -> Rows:
        """`numbers` has each new event's row. `of_stored` takes positions in the stored events."""

        def merged(old: slice, new: slice, order: np.ndarray) -> Rows:
            own = rows.take(numbers[new])
            if old.start == old.stop:
                return own
            return concatenate_rows([of_stored(self._kept[old]), own]).take(order)

        return self._disk.rows(merged(*block) for block in self._blocks())

    def _blocks(self) -> Iterator[tuple[slice, slice, np.ndarray]]:
        """Yield the next kept events, the next new ones, and the order of the two in a row."""
        for block in self._disk.blocks(len(self._kept) + len(self.places)):
            first, last = np.searchsorted(self.places, [block.start, block.stop])
            old = slice(block.start - first, block.stop - last)
            size = block.stop - block.start
            own = self.places[first:last] - block.start
            is_old, order = np.ones(size, bool), np.empty(size, np.int64)
            is_old[own], order[own] = False, np.arange(size - len(own), size)
            order[is_old] = np.arange(size - len(own))
            yield old, slice(first, last), order


def _used(stored: Events, kept: np.ndarray, disk: Spill) -> list[np.ndarray | None]:
    """Flag the users and the times that the kept events have, unless all are kept."""
    if len(kept) == stored.count:
        return [None, None]
    users, times = (disk.zeros(values.shape, bool) for values in (stored.users, stored.times))
    for block in disk.blocks(len(kept)):
        of_users, of_times = stored.indices(kept[block])
        users[of_users], times[of_times] = True, True
    return [users, times]


def _union(
    old: np.ndarray, is_used: np.ndarray | None, new: np.ndarray, disk: Spill
) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct values of two sorted arrays, and the place of each used old one."""
    new = disk.distinct(new)
    if not len(old):
        return new, old
    firsts = np.union1d(old[:: spill.BLOCK_ROWS], new[:: spill.BLOCK_ROWS])
    bounds = (pairwise([*np.searchsorted(of, firsts), len(of)]) for of in (old, new))

    def parts() -> Iterator[Arrays]:
        count = 0
        for (start, stop), of_new in zip(*bounds, strict=True):
            used = old[start:stop] if is_used is None else old[start:stop][is_used[start:stop]]
            values = np.append(used, new[slice(*of_new)])
            order = values.argsort(kind="stable")  # It finds the two runs, and merges them.
            values, is_first = values[order], np.ones(len(values), bool)
            is_first[1:] = values[1:] != values[:-1]
            places = np.zeros(stop - start, np.int64)
            where = slice(None) if is_used is None else is_used[start:stop]
            places[where] = (count - 1 + np.cumsum(is_first))[order < len(used)]
            count += int(np.count_nonzero(is_first))
            yield {"values": values[is_first], "places": places}

    both = disk.arrays(parts())
    return both["values"], both["places"]
