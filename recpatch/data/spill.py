"""Arrays with a value for each row, which may exceed the memory, and so live in temporary files."""

import math
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa

from recpatch.errors import UserError
from recpatch.features.rows import Rows
from recpatch.features.statistics import IdCounts

# The number of rows that are worked on at a time.
BLOCK_ROWS = 2**15
# Up to here NumPy sorts, which spares small data the start of DuckDB.
_MAX_SORTED_IN_MEMORY = 2**20
_MAX_COUNTED_IN_MEMORY = 2**22
_SORTING_MEMORY = "256MB"

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Spill:
    """Each array's file is deleted with it, or with the process.

    Attributes:
        job: The scratch folder of a job of the cache.
        on_progress: Called for each block. It may raise to stop the work.
    """

    job: Path
    on_progress: Callable[[], None]

    def blocks(self, count: int) -> Iterator[slice]:
        """There is one even if `count` is 0, so that results have their types."""
        for start in range(0, max(1, count), BLOCK_ROWS):
            self.on_progress()
            yield slice(start, min(start + BLOCK_ROWS, count))

    def runs(self, in_order: np.ndarray) -> Iterator[slice]:
        """Like `blocks`, but equal values stay together."""
        starts = np.unique(np.searchsorted(in_order, in_order[::BLOCK_ROWS]))
        for start, stop in pairwise([*starts.tolist(), len(in_order)]):
            self.on_progress()
            yield slice(start, stop)

    def zeros(self, shape: tuple[int, ...], dtype: type) -> np.ndarray:
        if not math.prod(shape):  # An empty file cannot be mapped.
            return np.zeros(shape, dtype)
        with self.new_file() as file:
            # A full disk then raises here, and does not kill the process at some later write.
            os.posix_fallocate(file.fileno(), 0, math.prod(shape) * np.dtype(dtype).itemsize)
            return np.asarray(np.memmap(file, dtype, "r+", shape=shape))

    def arrays(self, parts: Iterable[Arrays]) -> Arrays:
        """Concatenate the arrays of each name."""
        first, *more = islice(parts := iter(parts), 2)
        if not more:
            return first
        with closing(_Files(self)) as files:
            for part in chain([first], more, parts):
                files.append(part)
            return files.mapped()

    def array(self, parts: Iterable[np.ndarray]) -> np.ndarray:
        return self.arrays({"": part} for part in parts)[""]

    def rows(self, parts: Iterable[Rows]) -> Rows:
        """Like `concatenate_rows`."""

        def with_running_offsets() -> Iterator[Arrays]:
            values: Counter[str] = Counter()
            for index, rows in enumerate(parts):
                arrays = rows.to_arrays()
                for name, bags in rows.bags.items():
                    arrays[f"offsets/{name}"] = bags.offsets[bool(index) :] + values[name]
                    values[name] += len(bags.values)
                yield arrays

        return Rows.from_arrays(self.arrays(with_running_offsets()))

    def take(self, rows: Rows, positions: np.ndarray) -> Rows:
        return self.rows(rows.take(positions[block]) for block in self.blocks(len(positions)))

    def sorted(self, *keys: np.ndarray) -> list[np.ndarray]:
        """Sort by these int64 keys, stably. Return them, and then where each row came from."""
        count = len(keys[0])
        if count > _MAX_SORTED_IN_MEMORY:
            return list(self.arrays(self._sorted_on_disk(keys)).values())
        order = np.lexsort(keys[::-1])
        by_key = [self.array(key[order[block]] for block in self.blocks(count)) for key in keys]
        return [*by_key, self.array(order[block] for block in self.blocks(count))]

    def distinct(self, in_order: np.ndarray) -> np.ndarray:
        def firsts(block: slice) -> np.ndarray:
            values = in_order[max(0, block.start - 1) : block.stop]
            is_first = np.append(not block.start, values[1:] != values[:-1])
            return values[is_first[: len(values)]]

        return self.array(map(firsts, self.blocks(len(in_order))))

    def _sorted_on_disk(self, keys: tuple[np.ndarray, ...]) -> Iterator[Arrays]:
        import duckdb

        names = [f"key_{number}" for number in range(len(keys) + 1)]
        schema = pa.schema(dict.fromkeys(names, pa.int64()))
        # DuckDB would turn these into errors of its own.
        stops: list[BaseException] = []

        def batches() -> Iterator[pa.RecordBatch]:
            try:
                for block in self.blocks(len(keys[0])):
                    places = np.arange(block.start, block.stop)
                    yield pa.record_batch([*(key[block] for key in keys), places], schema)
            except BaseException as error:
                stops.append(error)
                raise

        with tempfile.TemporaryDirectory(dir=self.job) as folder:
            # With one thread it starts none, so a rank keeps to its core, and may have been forked.
            config = {"threads": "1", "memory_limit": _SORTING_MEMORY, "temp_directory": folder}
            try:
                with duckdb.connect(config={**config}) as database:
                    database.execute("SET enable_progress_bar = false")
                    table = database.from_arrow(
                        pa.RecordBatchReader.from_batches(schema, batches())
                    )
                    for batch in table.order(", ".join(names)).to_arrow_reader(BLOCK_ROWS):
                        yield {name: batch[name].to_numpy() for name in names}
            except (duckdb.Error, OSError) as error:
                raise (stops[0] if stops else OSError(f"cannot sort the rows: {error}")) from None

    def new_file(self) -> IO[bytes]:
        # Not in the job's folder, where NFS would give it a name for as long as it is mapped.
        return tempfile.TemporaryFile(dir=self.job.parent)


@contextmanager
def scratch_disk(on_progress: Callable[[], None]) -> Iterator[Spill]:
    """For work outside the cache, in the temporary folder. Its arrays outlive the block."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            yield Spill(Path(folder), on_progress)
    except OSError as error:
        raise UserError(f"cannot use {tempfile.gettempdir()} (TMPDIR moves it): {error}") from None


class _Files:
    """A growing array for each name."""

    def __init__(self, disk: Spill) -> None:
        self._disk = disk
        self._files: dict[str, IO[bytes]] = {}
        self._like: Arrays = {}
        self.lengths: Counter[str] = Counter()

    def append(self, part: Arrays) -> None:
        self._disk.on_progress()
        for name, array in part.items():
            if name not in self._files:
                self._files[name], self._like[name] = self._disk.new_file(), array[:0].copy()
            self._files[name].write(
                np.ascontiguousarray(array, self._like[name].dtype).ravel().data
            )
            self.lengths[name] += len(array)

    def mapped(self) -> Arrays:
        arrays = {}
        for name, like in self._like.items():
            self._files[name].flush()
            shape = self.lengths[name], *like.shape[1:]
            if math.prod(shape):
                arrays[name] = np.asarray(
                    np.memmap(self._files[name], like.dtype, "r", shape=shape)
                )
            else:
                arrays[name] = np.empty(shape, like.dtype)
        return arrays

    def close(self) -> None:
        for file in self._files.values():
            file.close()


class SpilledCounts(IdCounts):
    """Moves its counts to the disk whenever they are many, and adds those up at the end."""

    def __init__(self, disk: Spill) -> None:
        super().__init__()
        self._disk = disk
        self._spilled = _Files(disk)

    def add_counts(self, codes: np.ndarray, counts: np.ndarray) -> None:
        super().add_counts(codes, counts)
        if len(self._parts[0][0]) > _MAX_COUNTED_IN_MEMORY:
            self._spill()

    def result(self) -> tuple[np.ndarray, np.ndarray]:
        if self._spilled.lengths:
            self._spill()
            with closing(self._spilled) as files:
                codes, counts = files.mapped().values()
            codes, order = self._disk.sorted(codes)

            def added_up(run: slice) -> Arrays:
                distinct, firsts = np.unique(codes[run], return_index=True)
                return {"codes": distinct, "counts": np.add.reduceat(counts[order[run]], firsts)}

            total = self._disk.arrays(map(added_up, self._disk.runs(codes)))
            self._parts, self._spilled = [(total["codes"], total["counts"])], _Files(self._disk)
        return super().result()

    def _spill(self) -> None:
        codes, counts = super().result()
        self._spilled.append({"codes": codes, "counts": counts})
        self._parts = [(codes[:0].copy(), counts[:0].copy())]
