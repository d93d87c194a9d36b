"""Each user's rows in time order, for histories and for the leave-last-out split."""

import numpy as np

from recpatch.data.columns.ids import MISSING
from recpatch.data.prepare.split import SETS

# A user with fewer rows keeps them all for training.
_MIN_ROWS_TO_HOLD_OUT = 3


class Timeline:
    """All rows sorted by user, then by the set that their file is for, the time and file order."""

    def __init__(self, users: np.ndarray, times: np.ndarray, file_sets: np.ndarray) -> None:
        self.order = np.lexsort([times, file_sets, users])
        sorted_users = users[self.order]
        starts_user = np.concatenate([[True], sorted_users[1:] != sorted_users[:-1]])
        starts_user |= sorted_users == MISSING  # A row without a user is nobody's history.
        starts = np.flatnonzero(starts_user)
        counts = np.diff(starts, append=len(users))
        # For each row: its position in the order, its user's first position, and their row count.
        self._position = np.empty_like(self.order)
        self._position[self.order] = np.arange(len(users))
        self._user_start = np.repeat(starts, counts)[self._position]
        self._user_count = np.repeat(counts, counts)[self._position]

    def spans(self, rows: np.ndarray) -> np.ndarray:
        """Return [rows, 2]: the start and the stop of each row's history."""
        return np.stack([self._user_start[rows], self._position[rows]], axis=1)

    def sets_by_last(self, rows: np.ndarray) -> np.ndarray:
        """Return indices into SETS: a user's last row is test, and the one before it eval."""
        later_rows = self._user_start[rows] + self._user_count[rows] - 1 - self._position[rows]
        set_indices = np.maximum(len(SETS) - 1 - later_rows, 0)
        return np.where(self._user_count[rows] >= _MIN_ROWS_TO_HOLD_OUT, set_indices, 0)


def window_ends(spans: np.ndarray, length: int) -> np.ndarray:
    """Return every `length`-th row of each user, from the last back, if it has a history.

    The histories of those rows then cover each of the user's rows once.
    """
    _, users, counts = np.unique(spans[:, 0], return_inverse=True, return_counts=True)
    earlier_rows = spans[:, 1] - spans[:, 0]
    later_rows = counts[users] - 1 - earlier_rows
    return np.flatnonzero((earlier_rows > 0) & (later_rows % length == 0))
