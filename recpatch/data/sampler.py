"""Which rows make a step's global batch. The number of ranks has no say in it."""

from functools import lru_cache

import numpy as np

from recpatch.data.columns.ids import splitmix64

# An epoch shuffles blocks of rows, and then the rows within each window of blocks, so reads stay
# close together on disk. A set of up to one window, about a million rows, is shuffled fully.
_BLOCK_ROWS = 2**10
_WINDOW_BLOCKS = 2**10


def permutation(count: int, *seeds: int) -> np.ndarray:
    """By sorting hashes, since NumPy's generators may change between releases."""
    key = np.zeros(1, np.uint64)
    for seed in seeds:
        key = splitmix64(key ^ np.uint64(seed))
    return np.argsort(splitmix64(np.arange(count, dtype=np.uint64) + key))


class GlobalBatchSampler:
    """Each epoch holds every row once, so its last batch may be smaller."""

    def __init__(self, row_count: int, batch_size: int, seed: int | None = None) -> None:
        """Without a seed the rows keep their order."""
        self.row_count, self.batch_size, self._seed = row_count, batch_size, seed
        self.steps_per_epoch = -(-row_count // batch_size)
        self._window = lru_cache(maxsize=2)(self._window_rows)
        self._blocks = lru_cache(maxsize=1)(self._epoch_blocks)

    def rows(self, step: int) -> np.ndarray:
        """The rows of the 0-based `step`, counted over all epochs."""
        epoch, batch = divmod(step, self.steps_per_epoch)
        start = batch * self.batch_size
        stop = min(start + self.batch_size, self.row_count)
        if self._seed is None:
            return np.arange(start, stop)
        _, bounds = self._blocks(epoch)
        first, last = np.searchsorted(bounds, [start, stop - 1], side="right") - 1
        parts = [
            self._window(epoch, window)[max(0, start - bounds[window]) : stop - bounds[window]]
            for window in range(first, last + 1)
        ]
        return np.concatenate(parts)

    def _epoch_blocks(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """The blocks' first rows, and each window's first position in the epoch."""
        starts = (
            permutation(-(-self.row_count // _BLOCK_ROWS), self._seed or 0, epoch) * _BLOCK_ROWS
        )
        sizes = np.minimum(self.row_count - starts, _BLOCK_ROWS)
        return starts, (np.cumsum(sizes) - sizes)[::_WINDOW_BLOCKS]

    def _window_rows(self, epoch: int, window: int) -> np.ndarray:
        starts = self._blocks(epoch)[0][window * _WINDOW_BLOCKS :][:_WINDOW_BLOCKS]
        rows = (starts[:, None] + np.arange(_BLOCK_ROWS)).ravel()
        rows = rows[rows < self.row_count]
        return rows[permutation(len(rows), self._seed or 0, epoch, window)]


class ContiguousRankSampler(GlobalBatchSampler):
    """Rows in order on each rank, so that its outputs add up to its share of all the rows."""

    def __init__(self, row_count: int, batch_size: int, ranks: int) -> None:
        self._each = max(1, batch_size // ranks)
        super().__init__(row_count, self._each * ranks)
        sizes = row_count // ranks + (np.arange(ranks) < row_count % ranks)
        self._stops, self._starts = np.cumsum(sizes), np.cumsum(sizes) - sizes

    def rows(self, step: int) -> np.ndarray:
        rows = self._starts[:, None] + step * self._each + np.arange(self._each)
        return rows[rows < self._stops[:, None]]
