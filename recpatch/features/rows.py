"""Rows as NumPy arrays, in memory or mapped from a file."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from recpatch.config.layout import Layout, columns_of
from recpatch.features.packed import DictionaryMatrix, PackedMatrix

if TYPE_CHECKING:
    from recpatch.features.events import Events

_SLICE_ROWS = 2**16

# These matrices of parsed rows serve only their `Profile`, and are no part of the fingerprint.
# For each of `Layout.tasks_with_label_texts`, the code of the label's text.
LABEL_CODES = "label_codes"
# For each of `Layout.fill_values`, 1 where a missing number was replaced.
FILLED = "filled"
# A hash of each row's ids and numbers, which stands for them in the fingerprint.
ROW_HASHES = "row_hashes"
# The matrices that encoded rows no longer have.
ONLY_PARSED = "class_codes", LABEL_CODES, FILLED, ROW_HASHES
# The matrix with each row's number among the good rows of all sets' files.
SOURCE_ROWS = "source_rows"


@dataclass(frozen=True)
class Bags:
    """A list for each row: row i has `values[offsets[i]:offsets[i + 1]]`."""

    offsets: np.ndarray
    values: np.ndarray
    weights: np.ndarray | None = None

    @classmethod
    def from_lengths(
        cls, lengths: np.ndarray, values: np.ndarray, weights: np.ndarray | None = None
    ) -> "Bags":
        return cls(np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)]), values, weights)

    @classmethod
    def from_spans(
        cls, values: np.ndarray, starts: np.ndarray, stops: np.ndarray, limit: int | None = None
    ) -> "Bags":
        """Give each row `values[start:stop]`, or only the last `limit` of them."""
        positions = cls.of_ranges(starts, stops, limit)
        return cls(positions.offsets, values[positions.values])

    @classmethod
    def of_ranges(cls, starts: np.ndarray, stops: np.ndarray, limit: int | None = None) -> "Bags":
        """Give each row `range(start, stop)`, or only the last `limit` of it."""
        if limit is not None:
            starts = np.maximum(starts, stops - limit)
        return cls.from_lengths(stops - starts, _concatenated_ranges(starts, stops))

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    def newest(self, limit: int | None) -> "Bags":
        """Keep the last `limit` values of each row, without weights."""
        return Bags.from_spans(self.values, self.offsets[:-1], self.offsets[1:], limit)

    def take(self, rows: np.ndarray) -> "Bags":
        starts, stops = self.offsets[rows], self.offsets[rows + 1]
        positions = _concatenated_ranges(starts, stops)
        weights = None if self.weights is None else self.weights[positions]
        return Bags.from_lengths(stops - starts, self.values[positions], weights)

    def where(self, is_kept: np.ndarray) -> "Bags":
        """Keep the values for which `is_kept` is true."""
        kept_before = np.concatenate([[0], np.cumsum(is_kept)])
        weights = None if self.weights is None else self.weights[is_kept]
        return Bags(kept_before[self.offsets], self.values[is_kept], weights)

    def followed_by(self, other: "Bags") -> "Bags":
        """Append `other`'s list to each row's."""
        count = len(self.lengths)
        in_turn = _concatenate_bags([self, other]).take(
            np.arange(2 * count).reshape(2, -1).T.ravel()
        )
        return Bags(in_turn.offsets[::2], in_turn.values, in_turn.weights)

    def replace_rows(self, where: np.ndarray, other: "Bags") -> "Bags":
        """Take `other`'s list for the rows where `where` is true."""
        rows = np.arange(len(where))
        return _concatenate_bags([self, other]).take(np.where(where, rows + len(rows), rows))


def _concatenate_bags(parts: list[Bags]) -> Bags:
    weights = [part.weights for part in parts if part.weights is not None]
    return Bags.from_lengths(
        np.concatenate([part.lengths for part in parts]),
        np.concatenate([part.values for part in parts]),
        np.concatenate(weights) if len(weights) == len(parts) else None,
    )


def _concatenated_ranges(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    lengths = stops - starts
    shifts = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
    return shifts + np.arange(len(shifts))


@dataclass(frozen=True)
class Rows:
    """Parsed or encoded rows.

    `matrices` has "ids", "numbers", "labels" and "groups", and where they are needed
    "sample_weights", "spans", "raw", "is_event" and, until they are encoded, "class_codes".
    Held-out rows also have "entities" and "source_rows". These names are a stored format. Each
    matrix is row-major, so that a shuffled row costs one read, and not one for each column.
    Parsed "ids" and "numbers", and the cache's encoded "ids", may be a `PackedMatrix`.
    """

    matrices: dict[str, np.ndarray]
    # By feature, those that have a list of ids in each row.
    bags: dict[str, Bags]
    # A row's "spans" are the start and the stop of its past in these.
    events: "Events | None" = None

    def __len__(self) -> int:
        if not self.matrices:
            return len(next(iter(self.bags.values())).offsets) - 1
        return len(next(iter(self.matrices.values())))

    def take(self, rows: np.ndarray) -> "Rows":
        return Rows(
            {name: _take(matrix, rows) for name, matrix in self.matrices.items()},
            {name: bags.take(rows) for name, bags in self.bags.items()},
            self.events,
        )

    def select(self, names: list[str]) -> "Rows":
        """Keep the matrices and the bags of these names."""
        return Rows(
            {name: self.matrices[name] for name in names if name not in self.bags},
            {name: self.bags[name] for name in names if name in self.bags},
        )

    def part(self, rows: slice) -> "Rows":
        """Like `take`, but the matrices are views."""
        matrices = {name: matrix[rows] for name, matrix in self.matrices.items()}
        bags = {name: of.take(np.arange(rows.start, rows.stop)) for name, of in self.bags.items()}
        return Rows(matrices, bags, self.events)

    def slices(self) -> Iterator[tuple[int, "Rows"]]:
        """Yield each slice's first row number and its rows, so that memory stays bounded."""
        for start in range(0, len(self), _SLICE_ROWS):
            yield start, self.part(slice(start, min(start + _SLICE_ROWS, len(self))))

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Flatten all but the events into named arrays. The names are a stored format."""
        arrays = {f"matrix/{name}": np.asarray(matrix) for name, matrix in self.matrices.items()}
        for name, bags in self.bags.items():
            arrays[f"offsets/{name}"] = bags.offsets
            arrays[f"values/{name}"] = bags.values
            if bags.weights is not None:
                arrays[f"weights/{name}"] = bags.weights
        return arrays

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> "Rows":
        bags = {
            name: Bags(offsets, arrays[f"values/{name}"], arrays.get(f"weights/{name}"))
            for name, offsets in arrays_under("offsets", arrays).items()
        }
        return cls(arrays_under("matrix", arrays), bags)


def _take(matrix: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """NumPy's `take` is the quicker, but would first copy all of a matrix's column."""
    if isinstance(matrix, PackedMatrix):
        return matrix.take(rows)
    return matrix.take(rows, axis=0) if matrix.flags.c_contiguous else matrix[rows]


def concatenate_rows(parts: list[Rows]) -> Rows:
    first = parts[0]
    return Rows(
        {name: np.concatenate([part.matrices[name] for part in parts]) for name in first.matrices},
        {name: _concatenate_bags([part.bags[name] for part in parts]) for name in first.bags},
    )


def arrays_under(prefix: str, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the arrays whose key is `PREFIX/NAME`, by NAME."""
    prefix += "/"
    return {k.removeprefix(prefix): array for k, array in arrays.items() if k.startswith(prefix)}


def codes_by_feature(layout: Layout, rows: Rows) -> dict[str, np.ndarray]:
    """Return all ids of each sparse feature and stored sequence, as one flat array."""
    single = dict(zip(layout.single_id_features, np.asarray(rows.matrices["ids"]).T, strict=True))
    return single | {name: bags.values for name, bags in rows.bags.items()}


def counted_values(layout: Layout, rows: Rows) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Return each feature's parsed values, and how often each occurs. A value may come twice.

    A dense feature's are [values, width].
    """
    found = {}
    ids, numbers = rows.matrices["ids"], rows.matrices["numbers"]
    if isinstance(ids, DictionaryMatrix) and isinstance(numbers, DictionaryMatrix):
        for name, (codes, counts) in zip(layout.single_id_features, ids.counted, strict=True):
            found[name] = codes[:, 0], counts
        found |= dict(zip(layout.dense_features, numbers.counted, strict=True))
    else:
        once = np.ones(len(rows), np.int64)
        found = {name: (ids[:, n], once) for n, name in enumerate(layout.single_id_features)}
        for name in layout.dense_features:
            found[name] = numbers[:, columns_of(name, layout.number_columns)], once
    for name, bags in rows.bags.items():
        found[name] = bags.values, np.ones(len(bags.values), np.int64)
    return found
