"""The parsed rows of all files, dealt into the train, eval and test sets."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from xxhash import xxh3_64, xxh3_64_hexdigest

from recpatch.config.root import Config
from recpatch.config.schema.tasks import ClassLabel
from recpatch.data.columns.classes import class_positions
from recpatch.data.columns.ids import MISSING
from recpatch.data.prepare.carried_events import CarriedEvents
from recpatch.data.prepare.parse_files import Heartbeat, ReadingReport
from recpatch.data.prepare.split import SETS, sets_by_row, time_limits
from recpatch.data.prepare.user_timeline import Timeline
from recpatch.data.rows import Rows, concatenate_rows, map_rows
from recpatch.errors import UserError
from recpatch.utils.filesystem import joined

# These matrices only put the rows in order, and are not encoded.
_ORDERING_MATRICES = ("users", "times", "split_times")


class ParsedData:
    def __init__(
        self,
        config: Config,
        parts: dict[str, list[Path]],
        heartbeat: Heartbeat,
        carried: CarriedEvents | None = None,
    ) -> None:
        """`parts` has the folders of each set with files of its own, with "train" first."""
        self._config = config
        self._parts = parts
        self._heartbeat = heartbeat
        self.set_names = [name for name in SETS if name in parts or config.data.split.makes(name)]
        # By task, the classes of the training rows, once they have been found.
        self.classes: dict[str, list[ClassLabel]] = {}

        self.report = ReadingReport()
        for folders in parts.values():
            for folder in folders:
                self.report.add(ReadingReport.load(folder))
        for side_table, matches in self.report.matches.items():
            if not matches:
                problem = f"no row's key is in {side_table}; 007 is not 7"
                raise config.error(("data", "join"), problem)

        self._timeline = None
        if config.data.history and self.report.rows:
            self._timeline = self._make_timeline(carried)
        for index, (name, where) in enumerate(config.history_filters.items()):
            if self.report.rows and not self._column("is_event", index).any():
                problem = f"no row passes this, by its column {where.column!r}"
                raise config.error(("features", name, "where"), problem)
        if config.data.split.by == "time":
            training_parts = (part for name, part in self._mapped() if name == "train")
            split_times = (part.matrices["split_times"][:, 0] for part in training_parts)
            self._time_limits = time_limits(config, split_times)

    def rows(self, set_name: str) -> Iterator[Rows]:
        """Yield a set's rows in slices. Raises UserError at the end if there were none."""
        file_set = set_name if set_name in self._parts else "train"
        count = 0
        for row_numbers, rows in self._slices(file_set):
            self._heartbeat(f"Encoding the data: {count:,} {set_name} rows")
            if self._timeline:
                rows.matrices["spans"] = self._timeline.spans(row_numbers)
            if file_set == "train":
                is_in_set = self._set_indices(row_numbers, rows) == SETS.index(set_name)
                if not is_in_set.all():
                    rows = rows.take(np.flatnonzero(is_in_set))
            if self._config.keeps_only_events:
                rows = rows.take(np.flatnonzero(rows.matrices["is_event"]))
            if self.classes:
                rows = self._with_class_positions(rows)
            count += len(rows)
            matrices = {k: m for k, m in rows.matrices.items() if k not in _ORDERING_MATRICES}
            yield replace(rows, matrices=matrices)
        if not count:
            raise self._empty_set_error(set_name, file_set)

    def folders(self, file_set: str) -> list[Path]:
        return self._parts[file_set]

    @property
    def timeline(self) -> Timeline:
        assert self._timeline is not None
        return self._timeline

    def converted(self, convert: Callable[[Rows], Rows]) -> Rows:
        """Convert all files' rows, and return them in one piece."""
        # `take` copies, so that no part keeps its files open.
        parts = [convert(rows).take(np.arange(len(rows))) for _, rows in self._mapped()]
        return concatenate_rows(parts)

    def _make_timeline(self, carried: CarriedEvents | None) -> Timeline:
        config = self._config
        users, times = (
            self._column("users"),
            self._column("times", 1) + 1j * self._column("times", 2),
        )
        if config.keeps_only_events:
            users[self._column("is_event") == 0] = MISSING
        file_sets = [np.full(len(p), SETS.index(name), np.int8) for name, p in self._mapped()]
        count = 0
        if carried:
            column = config.single_id_features.index(str(config.event_item))
            carried.choose(config, users, times, self._column("ids", column), self._column("times"))
            count = len(carried.users)
            users, times = np.append(carried.users, users), np.append(carried.times, times)
        file_sets.insert(0, np.zeros(count, np.int8))
        return Timeline(users, times, np.concatenate(file_sets), config.hides_ties, count)

    def _with_class_positions(self, rows: Rows) -> Rows:
        """Fill the labels in, and drop the rows whose label is no class and must be one."""
        config = self._config
        labels = rows.matrices["labels"].copy()
        is_bad = np.zeros(len(rows), bool)
        for name, codes in zip(self.classes, rows.matrices["class_codes"].T, strict=True):
            positions = class_positions(codes, self.classes[name])
            labels[:, config.label_columns.index(name)] = positions
            if config.class_tasks[name].missing == "error":
                is_bad |= np.isnan(positions)
        rows = replace(rows, matrices={**rows.matrices, "labels": labels})
        return rows.take(np.flatnonzero(~is_bad)) if is_bad.any() else rows

    def _mapped(self) -> Iterator[tuple[str, Rows]]:
        """Map the parts that have rows one at a time, since each holds some files open."""
        for name, folders in self._parts.items():
            for folder in folders:
                part = map_rows(folder)
                if part.matrices:
                    yield name, part

    def _slices(self, file_set: str) -> Iterator[tuple[np.ndarray, Rows]]:
        """Yield the rows of one set's files, with their numbers among the rows of all files."""
        first_row = 0
        for name, part in self._mapped():
            if name == file_set:
                for start, rows in part.slices():
                    yield first_row + start + np.arange(len(rows)), rows
            first_row += len(part)

    def _set_indices(self, row_numbers: np.ndarray, rows: Rows) -> np.ndarray:
        """Return the index into SETS for some rows of `data.train`."""
        split = self._config.data.split
        if split.by == "last" and self._timeline:
            return self._timeline.sets_by_last(row_numbers)
        if split.by == "time":
            times = rows.matrices["split_times"][:, 0]
            return np.searchsorted(self._time_limits, times, side="right")
        return sets_by_row(split, row_numbers)

    def _column(self, matrix: str, column: int = 0) -> np.ndarray:
        parts = [part.matrices[matrix][:, column].copy() for _, part in self._mapped()]
        return np.concatenate(parts)

    def _empty_set_error(self, set_name: str, file_set: str) -> UserError:
        data = self._config.data
        path = joined(data.root, data.paths()[file_set])
        if any(name == file_set for name, _ in self._mapped()):
            cause = f"data.split leaves it none of {path}"
        else:
            cause = f"{path} has no rows"
        details = [line.strip() for line in self.report.lines()[:2]]
        return UserError(" ".join([f"the {set_name} set is empty: {cause}.", *details]))


class Fingerprint:
    """A checksum of the parsed rows, whatever their files' names and times.

    Saved runs hold one, so what goes into it is a stored format.
    """

    def __init__(self) -> None:
        # One for each array, so that it does not matter where the slices end.
        self._digests: dict[str, xxh3_64] = defaultdict(xxh3_64)

    def track(self, set_name: str, slices: Iterable[Rows]) -> Iterator[Rows]:
        """Yield the slices, adding each to the checksum."""
        for rows in slices:
            arrays: dict[str, np.ndarray | None] = dict(rows.matrices)
            for name, bags in rows.bags.items():
                arrays[f"lengths/{name}"] = bags.lengths
                arrays[f"values/{name}"] = bags.values
                arrays[f"weights/{name}"] = bags.weights
            for name, values in arrays.items():
                if values is not None and values.size:
                    self._digests[f"{set_name}/{name}"].update(np.ascontiguousarray(values).data)
            yield rows

    def hexdigest(self) -> str:
        lines = sorted(f"{name}={digest.hexdigest()}" for name, digest in self._digests.items())
        return xxh3_64_hexdigest("\n".join(lines).encode())
