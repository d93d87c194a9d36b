"""The parsed rows of all files, and the set that each of them belongs to."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from recpatch.config.schema.root import Config
from recpatch.data.prepare.parse_files import Heartbeat, ReadingReport
from recpatch.data.prepare.split import SETS, sets_by_row, time_limits
from recpatch.data.prepare.user_timeline import Timeline
from recpatch.data.rows import Rows, map_rows
from recpatch.errors import UserError
from recpatch.utils.filesystem import joined

# Only there to put the rows in order.
_ORDERING = ("users", "times", "split_times")


class ParsedData:
    def __init__(self, config: Config, parts: dict[str, list[Path]], heartbeat: Heartbeat) -> None:
        """`parts` holds the parts of each set that has files of its own, training rows first."""
        self._config, self._heartbeat, self._origins = config, heartbeat, set(parts)
        self.set_names = [name for name in SETS if name in parts or config.data.split.makes(name)]
        self.report = ReadingReport()
        self._parts = [(name, folder) for name, folders in parts.items() for folder in folders]
        for _, folder in self._parts:
            self.report.add(ReadingReport.load(folder))
        for side in (name for name, count in self.report.matches.items() if not count):
            raise config.error(("data", "join"), f"no row's key is in {side}; 007 is not 7")
        self._timeline = None
        if config.data.history and any(self._mapped()):
            origins = [
                np.full(len(part), SETS.index(name), np.int8) for name, part in self._mapped()
            ]
            self._timeline = Timeline(
                self._column("users"), self._column("times"), np.concatenate(origins)
            )
        if config.data.split.by == "time":
            times = (
                part.matrices["split_times"][:, 0]
                for name, part in self._mapped()
                if name == "train"
            )
            self._time_limits = time_limits(config, times)

    def rows(self, name: str) -> Iterator[Rows]:
        origin, first_row, count = name if name in self._origins else "train", 0, 0
        for of_set, part in self._mapped():
            for start, rows in part.slices() if of_set == origin else ():
                self._heartbeat(f"Encoding the data: {count:,} {name} rows")
                numbers = first_row + start + np.arange(len(rows))
                if self._timeline:
                    rows.matrices["spans"] = self._timeline.spans(numbers)
                if origin == "train":
                    is_own = self._sets(numbers, rows) == SETS.index(name)
                    rows = rows if is_own.all() else rows.take(np.flatnonzero(is_own))
                count += len(rows)
                yield replace(
                    rows, matrices={k: m for k, m in rows.matrices.items() if k not in _ORDERING}
                )
            first_row += len(part)
        if not count:
            path = joined(self._config.data.root, self._config.data.paths()[origin])
            is_split = any(of_set == origin for of_set, _ in self._mapped())
            cause = f"data.split leaves it none of {path}" if is_split else f"{path} has no rows"
            raise UserError(
                " ".join(
                    [f"the {name} set is empty: {cause}.", *map(str.strip, self.report.lines()[:2])]
                )
            )

    def in_time_order(self, feature: str) -> np.ndarray:
        """The codes of an id feature, where the rows' spans point."""
        assert self._timeline is not None
        column = self._config.single_id_features.index(feature)
        return self._column("ids", column)[self._timeline.order]

    def events(self) -> tuple[np.ndarray, np.ndarray]:
        """The users and the times, in the same order."""
        assert self._timeline is not None
        return self._column("users")[self._timeline.order], self._column("times")[
            self._timeline.order
        ]

    def _mapped(self) -> Iterator[tuple[str, Rows]]:
        """One at a time, since each holds some files open."""
        for name, folder in self._parts:
            if (part := map_rows(folder)).matrices:
                yield name, part

    def _sets(self, numbers: np.ndarray, rows: Rows) -> np.ndarray:
        split = self._config.data.split
        if split.by == "last" and self._timeline:
            return self._timeline.sets_by_last(numbers)
        if split.by == "time":
            return np.searchsorted(
                self._time_limits, rows.matrices["split_times"][:, 0], side="right"
            )
        return sets_by_row(split, numbers)

    def _column(self, matrix: str, column: int = 0) -> np.ndarray:
        return np.concatenate(
            [part.matrices[matrix][:, column].copy() for _, part in self._mapped()]
        )
