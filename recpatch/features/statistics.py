"""Statistics that take the rows a slice at a time."""

from collections.abc import Sequence

import numpy as np

from recpatch.hashing import splitmix64
from recpatch.read.ids import MISSING, positions_among


class Moments:
    """Each column's count, mean and sum of squared deviations. NaN is left out."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = np.array(array, np.float64)
        self.count, self.mean, self.squared_deviations = self.array

    @classmethod
    def of(cls, values: np.ndarray, counts: np.ndarray | int = 1) -> "Moments":
        """`counts` says how often each row of `values` occurs."""
        # With a column's values next to each other, NumPy sums them several times as fast.
        columns = np.array(values.T, np.float64, order="C")
        is_missing = np.isnan(columns)
        weights = ~is_missing * counts
        count = weights.sum(axis=1)
        np.putmask(columns, is_missing, 0)
        mean = (columns * weights).sum(axis=1) / np.maximum(count, 1)
        columns -= mean[:, None]
        return cls(np.stack([count, mean, np.einsum("ij,ij->i", columns * weights, columns)]))

    def merge(self, other: "Moments") -> None:
        # From centred sums, since raw squares of timestamps lose every digit that matters.
        shift = other.mean - self.mean
        weight = other.count / np.maximum(self.count + other.count, 1)
        self.squared_deviations += other.squared_deviations + shift**2 * self.count * weight
        self.mean += shift * weight
        self.count += other.count

    @property
    def varies(self) -> np.ndarray:
        return self._raw_std > 1e-12 * np.abs(self.mean)

    @property
    def std(self) -> np.ndarray:
        """It is 1 for a column that never varies, so that dividing by it is safe."""
        return np.where(self.varies, self._raw_std, 1.0)

    @property
    def _raw_std(self) -> np.ndarray:
        return np.sqrt(self.squared_deviations / np.maximum(self.count, 1))


def sorted_distinct(*codes: np.ndarray, are_sorted: bool = False) -> np.ndarray:
    """Like `np.unique` and `np.union1d`, whose hash table is many times slower than a sort."""
    # A stable sort finds the runs that are sorted already, and only merges them.
    values = np.sort(np.concatenate(codes), kind="stable" if are_sorted else None)
    return values.compress(np.append(True, values[1:] != values[:-1])) if len(values) else values


def is_among(codes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Like `np.isin`, but it sorts `others`, which is much quicker if they are many."""
    return positions_among(np.sort(others), codes) != MISSING


class IdSet:
    """The distinct codes, but for MISSING."""

    def __init__(self, sorted_codes: np.ndarray) -> None:
        self._parts = [sorted_codes]

    @classmethod
    def of(cls, codes: np.ndarray) -> "IdSet":
        return cls(sorted_distinct(codes[codes != MISSING]))

    def merge(self, other: "IdSet") -> None:
        self._parts.append(other.array)
        # Merging only once the new parts outweigh the old keeps the whole pass near linear.
        if sum(map(len, self._parts[1:])) > len(self._parts[0]):
            self._parts = [self.array]

    @property
    def array(self) -> np.ndarray:
        if len(self._parts) > 1:
            self._parts = [sorted_distinct(*self._parts, are_sorted=True)]
        return self._parts[0]


class IdCounts:
    """How often each distinct code occurs."""

    def __init__(self, codes: np.ndarray | None = None, counts: np.ndarray | None = None) -> None:
        """Begin with none, or with what `result` has returned."""
        empty = np.empty(0, np.int64)
        self._parts = [(empty, empty) if codes is None or counts is None else (codes, counts)]
        self._are_sorted = True

    def add(self, codes: np.ndarray) -> None:
        if len(self._parts) == 1 and not len(self._parts[0][0]):
            self._parts = [np.unique(codes, return_counts=True)]
        else:
            self._add_part(*np.unique(codes, return_counts=True))

    def add_counts(self, codes: np.ndarray, counts: np.ndarray) -> None:
        self._are_sorted = False
        self._add_part(codes, counts)

    def _add_part(self, codes: np.ndarray, counts: np.ndarray) -> None:
        self._parts.append((codes, counts))
        # Merging only once the new parts outweigh the old keeps the whole pass near linear.
        if sum(len(codes) for codes, _ in self._parts[1:]) > len(self._parts[0][0]):
            self._merge()

    def result(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the sorted codes, and their counts."""
        if len(self._parts) > 1:
            self._merge()
        return self._parts[0]

    def of(self, codes: np.ndarray) -> np.ndarray:
        """Return the count of each of these codes."""
        known, counts = self.result()
        positions = positions_among(known, codes)
        return np.append(counts, 0)[np.where(positions == MISSING, -1, positions)]

    def _merge(self) -> None:
        codes, counts = map(np.concatenate, zip(*self._parts, strict=True))
        order = codes.argsort(kind="stable" if self._are_sorted else None)
        codes = codes.take(order)
        firsts = np.flatnonzero(np.append(True, codes[1:] != codes[:-1]))[: len(codes)]
        self._parts = [(codes.take(firsts), np.add.reduceat(counts.take(order), firsts))]


class IdSample:
    """The distinct ids with the lowest hashes: all of them, up to 65,536."""

    _MAX_SIZE = 2**16
    # It is odd, so no two ids have the same hash.
    _HASH_FACTOR = np.int64(-0x61C8864680B583EB)

    def __init__(self, hashes: np.ndarray | None = None) -> None:
        self._sorted = np.empty(0, np.int64) if hashes is None else hashes
        self._added: list[np.ndarray] = []

    @property
    def array(self) -> np.ndarray:
        self._sort()
        return self._sorted

    def add(self, codes: np.ndarray) -> None:
        hashes, in_range = self._hashes(codes)
        self._added.append(hashes.compress(in_range))
        if sum(map(len, self._added)) > self._MAX_SIZE:
            self._sort()

    def merge(self, other: "IdSample") -> None:
        self._added.append(other.array)

    def _sort(self) -> None:
        if self._added:
            self._sorted = sorted_distinct(self._sorted, *self._added)[: self._MAX_SIZE]
            self._added = []

    def count_unseen(self, codes: np.ndarray, counts: np.ndarray | int = 1) -> float:
        """Count the codes that were never added. If the sample is full, this is an estimate."""
        self._sort()
        hashes, in_range = self._hashes(codes)
        is_unseen = positions_among(self.array, hashes[in_range]) == MISSING
        unseen = np.broadcast_to(counts, codes.shape)[in_range][is_unseen].sum()
        return int(unseen) / ((self._max_hash + 2**63 + 1) / 2**64)

    @property
    def _max_hash(self) -> int:
        return int(self._sorted[-1]) if len(self._sorted) == self._MAX_SIZE else 2**63 - 1

    def _hashes(self, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the codes' hashes, and which of them are in the sample's range."""
        hashes = codes * self._HASH_FACTOR
        # The hash of MISSING is MISSING.
        return hashes, (hashes <= self._max_hash) & (hashes != MISSING)


class Quantiles:
    """Exact up to a quarter of a million values, and beyond that from a sample of about so many."""

    _MAX_SAMPLE = 2**18

    def __init__(self) -> None:
        self._count = 0
        self._values = np.empty(0)
        # The sample is the values whose hash is at most `_max_hash`.
        self._hashes = np.empty(0, np.uint64)
        self._max_hash = 2**64 - 1

    def add(self, values: np.ndarray) -> None:
        # A value's position is hashed, so the sample does not depend on where the slices end.
        self._hashes = np.append(self._hashes, splitmix64(self._count + np.arange(len(values))))
        self._values = np.append(self._values, values)
        self._count += len(values)
        while np.count_nonzero(is_kept := self._hashes <= self._max_hash) > self._MAX_SAMPLE:
            self._max_hash //= 2
        self._values = self._values[is_kept]
        self._hashes = self._hashes[is_kept]

    def at(self, fractions: Sequence[float] | np.ndarray) -> np.ndarray:
        """For each fraction, return the least value with that many below it, or else infinity."""
        sorted_values = np.append(np.sort(self._values), np.inf)
        return sorted_values[np.round(np.multiply(fractions, len(self._values))).astype(int)]
