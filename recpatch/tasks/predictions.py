"""What `Objective.predict` gives, as Arrow columns."""

from functools import cached_property

import numpy as np
import pyarrow as pa

from recpatch.data.features.encoder import Encoder
from recpatch.data.features.vocabulary import raw_ids
from recpatch.errors import UserError


class PredictionColumns:
    def __init__(self, encoder: Encoder) -> None:
        self._encoder, self._tasks = encoder, list(encoder.config.tasks)
        self._retrieval = encoder.config.retrieval

    def checked(self, k: int | None) -> int:
        """The number of items to find, which is 0 unless the task is retrieval."""
        if k is not None and not self._retrieval:
            raise UserError("k is for sasrec and two_tower; this model scores the rows as they are")
        if k is not None and not (isinstance(k, int | np.integer) and k >= 1):
            raise UserError(f"k must be a whole number from 1 up, not {k!r}")
        return min(int(k or max(self._retrieval.k)), len(self._items)) if self._retrieval else 0

    def width(self, k: int) -> int:
        return 2 * k or len(self._tasks)

    def of(
        self, values: np.ndarray | None, k: int, skipped: np.ndarray | None = None
    ) -> dict[str, pa.Array]:
        values = np.empty((0, self.width(k))) if values is None else values
        if not k:
            columns = zip(self._tasks, values.T.astype(np.float32, order="C"), strict=True)
            return {task: pa.array(column, mask=skipped) for task, column in columns}
        (task,), is_found = self._tasks, values[:, :k] > -np.inf  # Not so an item masked as seen.
        offsets = pa.array(np.append(0, is_found.sum(axis=1).cumsum()), pa.int32())
        lists = {
            task: self._items.take(values[:, k:][is_found].astype(np.int64)),
            f"{task}_scores": pa.array(values[:, :k][is_found].astype(np.float32)),
        }
        nulls = None if skipped is None else pa.array(skipped)
        if pa.types.is_large_string(self._items.type):
            lists[task] = lists[task].cast(pa.string())
        return {n: pa.ListArray.from_arrays(offsets, flat, mask=nulls) for n, flat in lists.items()}

    @cached_property
    def _items(self) -> pa.Array:
        assert self._retrieval is not None
        return raw_ids(self._encoder, self._retrieval.item)
