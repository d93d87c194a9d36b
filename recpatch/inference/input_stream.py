"""Stream files through a sharded model. Every rank reads them, and encodes its own rows."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from recpatch.config.schema.data import Files
from recpatch.data.batch import Batch, collate
from recpatch.data.columns.ids import MISSING
from recpatch.data.features.inference_encoder import InferenceEncoder
from recpatch.data.io.base import ColumnRequest, DataFile
from recpatch.data.io.chunk import BadRows, Chunk
from recpatch.data.io.csv_file import CsvFile
from recpatch.data.io.detect_format import open_file
from recpatch.data.io.parquet_file import ParquetFile
from recpatch.data.io.source import wanted_columns
from recpatch.data.io.writers import as_json_text
from recpatch.data.prepare.negative_sampling import with_negatives
from recpatch.data.prepare.split import SETS
from recpatch.data.rows import Rows
from recpatch.distributed.collectives import sum_over_ranks
from recpatch.distributed.failures import sync_errors
from recpatch.distributed.strings import all_gather_json
from recpatch.distributed.world import World
from recpatch.errors import UserError, suggest
from recpatch.runs.trained_run import TrainedRun
from recpatch.utils.filesystem import FileInfo, find_files


@dataclass(frozen=True)
class InputChunk:
    """Some consecutive rows of one file."""

    chunk: Chunk
    # The rows that are in this rank's batches, in their order.
    own: np.ndarray
    batches: list[Batch]


class InputStream:
    """Collective."""

    def __init__(
        self, run: TrainedRun, path: str, world: World, labelled: bool, keep: list[str]
    ) -> None:
        self._run, self._world, self._labelled, self.keep = run, world, labelled, keep
        self.rows_read, self.skipped, self._rows_used = 0, 0, 0
        with sync_errors(world.control):
            self._rows = InferenceEncoder(
                run.encoder, list(run.side_tables()), run.context.histories, labelled
            )
            self.found = find_files(".", path)
            self._filler = self._rows.filler()
            self._kept_types = self._common_types()
        self._without_row = np.zeros(len(run.config.single_id_features), np.int64)

    def stretches(self) -> Iterator[InputChunk]:
        for file in map(self._open, self.found):
            if not file.column_names():
                continue
            for block in file.read(self._columns(file)):
                for describe in block.bad_rows:
                    if not self._labelled:  # Nothing could stand for such a row in the output.
                        hint = "; if it has other columns, add --set data.columns=[...]"
                        raise UserError(describe() + hint * bool(file.options.columns))
                    self._refuse(describe)
                self.skipped += len(block.bad_rows)
                self.rows_read += len(block)
                if len(block):
                    yield self._stretch(file, Chunk.of(block))

    def kept(self, chunk: Chunk) -> dict[str, pa.Array]:
        return {
            name: chunk.columns[name].cast(kind) if kind else as_json_text(chunk.columns[name])
            for name, kind in self._kept_types.items()
        }

    def notes(self) -> list[str]:
        """Ids that are spelled in another way than in training would otherwise go unnoticed."""
        config = self._run.config
        counts = sum_over_ranks(torch.from_numpy(self._without_row), self._world.control).tolist()
        return [
            f"{name} is missing or unknown in {count:,} of {self.rows_read:,} rows"
            for name, count in zip(config.single_id_features, counts, strict=True)
            if count > self.rows_read / 2 and name not in self._rows.unused_features
        ]

    def _open(self, found: FileInfo) -> DataFile:
        """The words for a missing value stay, since those of training hold."""
        config = self._run.config
        names = dict.fromkeys([*self._rows.known_columns, *self.keep])
        wanted = ColumnRequest(list(names), wanted_columns(config).numeric)
        options = Files(
            columns=config.data.columns,
            format=config.data.format.model_copy(update={"missing": []}),
        )
        if options.columns:
            with suppress(UserError):
                file = open_file(found, options.model_copy(update={"columns": None}), wanted)
                if not self._rows.columns(lambda column: bool(file.matches(column)))[1]:
                    return file
        return open_file(found, options, wanted)

    def _common_types(self) -> dict[str, pa.DataType | None]:
        """None stands for text. Only Parquet says what type a column has up to its last row."""
        kinds: dict[str, set[Any]] = {name: set() for name in self.keep}
        for file in map(self._open, self.found if self.keep else ()):
            for name in (name for name in self.keep if len(file.matches(name)) == 1):
                kinds[name].add(file.type_of(name) if isinstance(file, ParquetFile) else None)
        known = {name: found - {pa.null()} for name, found in kinds.items()}
        return {name: found.pop() if len(found) == 1 else None for name, found in known.items()}

    def _columns(self, file: DataFile) -> list[str]:
        read, lacking = self._rows.columns(lambda column: bool(file.matches(column)))
        for column in (*lacking, *(name for name in self.keep if not file.matches(name))):
            hint = suggest(column, file.column_names())
            if isinstance(file, CsvFile) and not read:
                hint += ". If it has no header, add --set data.columns=[...]"
            raise UserError(f"{file.name} has no column {column!r}; {hint}")
        for column in (name for name in (*read, *self.keep) if len(file.matches(name)) > 1):
            raise UserError(f"{file.name} has more than one column {column!r}")
        return list(dict.fromkeys([*read, *self.keep]))

    def _stretch(self, file: DataFile, chunk: Chunk) -> InputChunk:
        config, world = self._run.config, self._world
        size = config.train.eval_batch_size
        starts = range(0, len(chunk), size)
        steps = (np.arange(start, min(start + size, len(chunk))) for start in starts)
        own = np.concatenate([np.array_split(step, world.size)[world.rank] for step in steps])
        with sync_errors(world.control):
            own, rows = self._encode(chunk, own, isinstance(file, CsvFile))
        self._without_row += (rows.matrices["ids"][: len(own)] == MISSING).sum(axis=0)
        bounds = np.searchsorted(own, [*starts, len(chunk)])
        counts = np.array(all_gather_json(np.diff(bounds).tolist(), world.control))
        self.skipped += len(chunk) - int(counts.sum())
        batches = []
        for first, last, of_ranks in zip(bounds, bounds[1:], counts.T, strict=False):
            taken = rows.take(np.arange(first, last))
            batches += [self._batch(taken, of_ranks)] if of_ranks.any() else []
        return InputChunk(chunk, own, batches)

    def _batch(self, rows: Rows, counts: np.ndarray) -> Batch:
        config, each = self._run.config, 1
        if self._labelled and config.data.negatives and (catalogue := self._run.context.catalogue):
            each, first = (
                config.data.negatives.count + 1,
                self._rows_used + counts[: self._world.rank].sum(),
            )
            rows = with_negatives(config, rows, catalogue, len(SETS), int(first))
        self._rows_used += int(counts.sum())
        taken = rows if len(rows) else self._filler
        return collate(config, taken, len(rows), each * int(counts.sum()), training=False)

    def _encode(self, chunk: Chunk, own: np.ndarray, is_csv: bool) -> tuple[np.ndarray, Rows]:
        while len(own):
            try:
                return own, self._rows.encode(chunk.take(own), is_csv)
            except BadRows as bad:
                self._refuse(bad.describe)
                own = np.delete(own, bad.rows)
        return own, self._filler

    def _refuse(self, describe: Callable[[], str]) -> None:
        if self._run.config.data.on_bad_row == "error":
            raise UserError(f"{describe()}. To pass over such rows, add --set data.on_bad_row=skip")
