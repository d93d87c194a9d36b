"""Rows as NumPy arrays, in memory or mapped from a folder."""

import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

_SLICE_ROWS = 2**16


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

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    @classmethod
    def between(
        cls, values: np.ndarray, starts: np.ndarray, stops: np.ndarray, last: int | None = None
    ) -> "Bags":
        """For each row `values[start:stop]`, or no more than the `last` of them."""
        starts = starts if last is None else np.maximum(starts, stops - last)
        return cls.from_lengths(stops - starts, values[_positions(starts, stops)])

    def take(self, rows: np.ndarray) -> "Bags":
        starts, stops = self.offsets[rows], self.offsets[rows + 1]
        taken = _positions(starts, stops)
        weights = None if self.weights is None else self.weights[taken]
        return Bags.from_lengths(stops - starts, self.values[taken], weights)

    def or_else(self, other: "Bags", takes_other: np.ndarray) -> "Bags":
        weights = None
        if self.weights is not None and other.weights is not None:
            weights = np.append(self.weights, other.weights)
        lengths, values = (
            np.append(self.lengths, other.lengths),
            np.append(self.values, other.values),
        )
        rows = np.arange(len(takes_other)) + len(takes_other) * takes_other
        return Bags.from_lengths(lengths, values, weights).take(rows)


def _positions(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    lengths = stops - starts
    shifts = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
    return shifts + np.arange(len(shifts))


@dataclass(frozen=True)
class Rows:
    """Each matrix is row-major, so that a shuffled row costs one read and not one a column."""

    matrices: dict[str, np.ndarray]
    bags: dict[str, Bags]
    # Some id features of all sets' rows in time order, into which the matrix `spans` points.
    timelines: dict[str, np.ndarray] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(next(iter(self.matrices.values())))

    def take(self, rows: np.ndarray) -> "Rows":
        return Rows(
            {name: matrix.take(rows, axis=0) for name, matrix in self.matrices.items()},
            {name: bags.take(rows) for name, bags in self.bags.items()},
            self.timelines,
        )

    def slices(self, growth: int = 1) -> Iterator[tuple[int, "Rows"]]:
        """The first row's number and the rows of each slice, so that memory stays bounded."""
        step = max(1, _SLICE_ROWS // growth)
        for start in range(0, len(self), step):
            rows = np.arange(start, min(start + step, len(self)))
            matrices = {
                name: matrix[start : start + step] for name, matrix in self.matrices.items()
            }
            yield (
                start,
                Rows(
                    matrices, {n: bags.take(rows) for n, bags in self.bags.items()}, self.timelines
                ),
            )


def write_rows(folder: Path, pieces: Iterable[Rows]) -> None:
    """Append the pieces to flat files in a new folder."""
    folder.mkdir(exist_ok=True)
    arrays: dict[str, dict[str, Any]] = {}
    bag_ends: dict[str, int] = {}

    def append(name: str, array: np.ndarray) -> None:
        blank = {
            "file": f"{len(arrays)}.bin",
            "dtype": array.dtype.str,
            "shape": [0, *array.shape[1:]],
        }
        entry = arrays.setdefault(name, blank)
        with open(folder / entry["file"], "ab" if entry["shape"][0] else "wb") as file:
            file.write(np.ascontiguousarray(array, entry["dtype"]).ravel().data)
        entry["shape"][0] += len(array)

    for piece in pieces:
        for name, matrix in piece.matrices.items():
            append(f"matrix/{name}", matrix)
        for name, bags in piece.bags.items():
            offsets = bags.offsets[1:] + bag_ends[name] if name in bag_ends else bags.offsets
            append(f"offsets/{name}", offsets)
            append(f"values/{name}", bags.values)
            if bags.weights is not None:
                append(f"weights/{name}", bags.weights)
            bag_ends[name] = bag_ends.get(name, 0) + len(bags.values)
    (folder / "arrays.json").write_text(json.dumps(arrays))


def map_rows(folder: Path) -> Rows:
    parts: dict[str, dict[str, np.ndarray]] = {
        "matrix": {},
        "offsets": {},
        "values": {},
        "weights": {},
    }
    for key, entry in json.loads((folder / "arrays.json").read_text()).items():
        kind, _, name = key.partition("/")
        path, shape = folder / entry["file"], tuple(entry["shape"])
        if os.path.getsize(path) == 0:  # An empty file cannot be mapped.
            parts[kind][name] = np.empty(shape, entry["dtype"])
        else:
            parts[kind][name] = np.asarray(np.memmap(path, entry["dtype"], "r", shape=shape))
    bags = {
        name: Bags(offsets, parts["values"][name], parts["weights"].get(name))
        for name, offsets in parts["offsets"].items()
    }
    return Rows(parts["matrix"], bags)
