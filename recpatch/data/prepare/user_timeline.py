"""Each user's rows in time order, which is what histories and the leave-last-out split need."""

import numpy as np

from recpatch.data.columns.ids import MISSING
from recpatch.data.prepare.split import SETS

_FEWEST_ROWS_TO_HOLD_OUT = 3


class Timeline:
    """All rows sorted by user, then by the set that their file is for, the time and file order."""

    def __init__(self, users: np.ndarray, times: np.ndarray, origins: np.ndarray) -> None:
        self.order = np.lexsort([times, origins, users])
        in_order = users[self.order]
        # A row without a user is nobody's history.
        is_first = np.concatenate([[True], in_order[1:] != in_order[:-1]]) | (in_order == MISSING)
        firsts = np.flatnonzero(is_first[: len(users)])
        counts = np.diff(firsts, append=len(users))
        self._position = np.empty_like(self.order)
        self._position[self.order] = np.arange(len(users))
        self._first = np.repeat(firsts, counts)[self._position]
        self._count = np.repeat(counts, counts)[self._position]

    def spans(self, rows: np.ndarray) -> np.ndarray:
        """[rows, 2]: where the user's rows start, and where this one is."""
        return np.stack([self._first[rows], self._position[rows]], axis=1)

    def sets_by_last(self, rows: np.ndarray) -> np.ndarray:
        """Indices into SETS: a user's last row is test, and the one before it eval."""
        later = self._first[rows] + self._count[rows] - 1 - self._position[rows]
        held_out = np.maximum(len(SETS) - 1 - later, 0)
        return np.where(self._count[rows] >= _FEWEST_ROWS_TO_HOLD_OUT, held_out, 0)


def window_ends(spans: np.ndarray, length: int) -> np.ndarray:
    """The rows whose histories, of up to `length`, tile each user's rows from the last one back."""
    _, user, counts = np.unique(spans[:, 0], return_inverse=True, return_counts=True)
    earlier = spans[:, 1] - spans[:, 0]
    return np.flatnonzero((earlier > 0) & ((counts[user] - 1 - earlier) % length == 0))
