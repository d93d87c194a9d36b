"""The parsed rows of all files, and the set that each of them belongs to."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from recpatch.config.schema import Config
from recpatch.data.rows import Rows
from recpatch.data.split import SETS, sets_by_row
from recpatch.data.timeline import Timeline

# Only there to put the rows in order.
_ORDERING = ("users", "times")


class RawData:
    def __init__(
        self, config: Config, parts: dict[str, list[Rows]], heartbeat: Callable[[], None]
    ) -> None:
        """`parts` holds the parts of each set that has files of its own, training rows first."""
        self._config, self._heartbeat = config, heartbeat
        self._parts = [
            (name, part) for name, of_set in parts.items() for part in of_set if part.matrices
        ]
        self._origins = set(parts)
        self._timeline = None
        if config.data.history and self._parts:
            origins = [np.full(len(part), SETS.index(name), np.int8) for name, part in self._parts]
            self._timeline = Timeline(
                self._column("users"), self._column("times"), np.concatenate(origins)
            )

    def rows(self, name: str) -> Iterator[Rows]:
        origin, first_row = name if name in self._origins else "train", 0
        for of_set, part in self._parts:
            for start, rows in part.slices() if of_set == origin else ():
                self._heartbeat()
                numbers = first_row + start + np.arange(len(rows))
                matrices = {key: m for key, m in rows.matrices.items() if key not in _ORDERING}
                if self._timeline:
                    matrices["spans"] = self._timeline.spans(numbers)
                rows = replace(rows, matrices=matrices)
                if origin == "train":
                    rows = rows.take(np.flatnonzero(self._sets(numbers) == SETS.index(name)))
                yield rows
            first_row += len(part)

    def in_time_order(self, feature: str) -> np.ndarray:
        """The codes of an id feature, where the rows' spans point."""
        assert self._timeline is not None
        column = self._config.single_id_features.index(feature)
        return self._column("ids", column)[self._timeline.order]

    def _sets(self, numbers: np.ndarray) -> np.ndarray:
        split = self._config.data.split
        if split.by == "last" and self._timeline:
            return self._timeline.sets_by_last(numbers)
        return sets_by_row(split, numbers)

    def _column(self, matrix: str, column: int = 0) -> np.ndarray:
        return np.concatenate([part.matrices[matrix][:, column] for _, part in self._parts])
