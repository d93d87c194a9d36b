"""Make one rank's batches for some steps."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from recpatch.config.root import Config
from recpatch.data.batch import Batch
from recpatch.data.collate import rank_batch
from recpatch.data.row_penalty import PenaltyWeights
from recpatch.data.rows import Rows
from recpatch.data.sampler import GlobalBatchSampler
from recpatch.data.step_items import NegativeSampler


class TrainingBatches:
    """A step's batch depends on the data, the seed and the step alone."""

    def __init__(
        self, config: Config, rows: Rows, sampler: GlobalBatchSampler, catalogue: Rows | None
    ) -> None:
        self._config = config
        self._rows = rows
        self._sampler = sampler
        self._penalties = PenaltyWeights(config, rows, catalogue)
        self._negatives = None
        if config.samples_negatives:
            assert catalogue is not None
            self._negatives = NegativeSampler(config, catalogue)

    def loader(self, steps: range, rank: int, world_size: int) -> "BatchLoader":
        return BatchLoader(lambda step: self.of_rank(step, rank, world_size), steps)

    def of_rank(self, step: int, rank: int, world_size: int) -> Batch:
        row_numbers = self._sampler.rows(step)
        batch = self._collate(row_numbers, step, rank, world_size)
        if self._negatives:
            whole = batch if world_size == 1 else self._collate(row_numbers, step, 0, 1)
            batch = self._negatives.add_to(batch, whole)
        return self._penalties.add_to(batch)

    def _collate(self, row_numbers: np.ndarray, step: int, rank: int, world_size: int) -> Batch:
        batch = rank_batch(self._config, self._rows, row_numbers, rank, world_size)
        return replace(batch, step=step)


@dataclass
class BatchLoader:
    """Makes each step's batch when it is asked for, and times that."""

    make_batch: Callable[[int], Batch]
    steps: range
    _seconds: float = 0.0

    def __len__(self) -> int:
        return len(self.steps)

    def __iter__(self) -> Iterator[Batch]:
        for step in self.steps:
            started = time.perf_counter()
            batch = self.make_batch(step)
            self._seconds += time.perf_counter() - started
            yield batch

    def take_seconds(self) -> float:
        """Return the time spent on making batches since the last call."""
        seconds, self._seconds = self._seconds, 0.0
        return seconds
