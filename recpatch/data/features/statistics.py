"""Summaries that take the rows a slice at a time."""

from collections.abc import Sequence

import numpy as np

from recpatch.data.columns.ids import splitmix64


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


class Quantiles:
    """Exact up to a quarter of a million values, and beyond that of a sample of about so many."""

    _MOST = 2**18

    def __init__(self) -> None:
        self._values, self._lots = np.empty(0), np.empty(0, np.uint64)
        self._count, self._highest_lot = 0, 2**64 - 1

    def add(self, values: np.ndarray) -> None:
        # A value's lot follows from its number alone, so the sample does not depend on the slices.
        self._lots = np.append(self._lots, splitmix64(self._count + np.arange(len(values))))
        self._values = np.append(self._values, values)
        self._count += len(values)
        while np.count_nonzero(kept := self._lots <= self._highest_lot) > self._MOST:
            self._highest_lot //= 2
        self._values, self._lots = self._values[kept], self._lots[kept]

    def at(self, shares: Sequence[float] | np.ndarray) -> np.ndarray:
        """For each share, the least value with so many below it; infinite if there is none."""
        in_order = np.append(np.sort(self._values), np.inf)
        return in_order[np.round(np.multiply(shares, len(self._values))).astype(int)]
