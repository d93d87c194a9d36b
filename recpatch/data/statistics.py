"""Summaries that take the rows a slice at a time."""

import numpy as np


class Moments:
    """Each column's mean and standard deviation. NaN is left out."""

    def __init__(self, columns: int) -> None:
        self.count, self.mean, self._squares = (np.zeros(columns) for _ in range(3))

    def add(self, values: np.ndarray) -> None:
        # Merged from centred sums, since raw squares of timestamps lose every digit that matters.
        values = values.astype(np.float64)
        count = np.count_nonzero(~np.isnan(values), axis=0)
        mean = np.nansum(values, axis=0) / np.maximum(count, 1)
        shift, share = mean - self.mean, count / np.maximum(self.count + count, 1)
        self._squares += np.nansum((values - mean) ** 2, axis=0) + shift**2 * self.count * share
        self.mean += shift * share
        self.count += count

    @property
    def std(self) -> np.ndarray:
        """1 for a column that never varies, so that dividing by it is safe."""
        std = np.sqrt(self._squares / np.maximum(self.count, 1))
        return np.where(std > 1e-12 * np.abs(self.mean), std, 1.0)


class IdCounts:
    """The distinct codes, in order, and how often each occurs."""

    def __init__(self) -> None:
        self._parts = [(np.empty(0, np.int64), np.empty(0, np.int64))]

    def add(self, codes: np.ndarray) -> None:
        self._parts.append(np.unique(codes, return_counts=True))
        # Merging only once the new parts outweigh the old keeps the whole pass near linear.
        if sum(len(codes) for codes, _ in self._parts[1:]) > len(self._parts[0][0]):
            self.result()

    def result(self) -> tuple[np.ndarray, np.ndarray]:
        codes, counts = map(np.concatenate, zip(*self._parts, strict=True))
        distinct, position = np.unique(codes, return_inverse=True)
        self._parts = [(distinct, np.bincount(position, counts, len(distinct)).astype(np.int64))]
        return self._parts[0]
