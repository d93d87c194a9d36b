"""One rank's part of a step, as tensors."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch

from recpatch.config.root import Config
from recpatch.data.columns.ids import MISSING
from recpatch.data.rows import Bags, Rows
from recpatch.data.sampler import GlobalBatchSampler

NO_ID = int(MISSING)
# The fields of a `Batch` that have an entry for each id, and not for each row.
_ONE_FOR_EACH_ID = "ids", "id_weights", "penalty_weights"


@dataclass(frozen=True)
class Batch:
    # As in TorchRec's KeyedJaggedTensor: for each feature of `keys` in turn, `lengths` has each
    # row's number of ids, and `ids` has those ids.
    keys: list[str]
    lengths: torch.Tensor
    ids: torch.Tensor
    ids_per_key: list[int]
    numbers: torch.Tensor
    labels: torch.Tensor
    groups: torch.Tensor
    # A rank without rows gets a filler row, so that no model sees an empty batch. This is then 0.
    real_rows: int
    global_rows: int
    # [2, pairs]: a row, and an item that its user has seen. Only for `mask_seen`, outside training.
    seen_pairs: torch.Tensor | None = None
    # One for each id, if any feature has weights.
    id_weights: torch.Tensor | None = None
    sample_weights: torch.Tensor | None = None
    # [rows, the model's raw columns] as int64, which for times and numbers are a float64's bits.
    raw: torch.Tensor | None = None
    # For training: the step, this rank, and each rank's rows of the global batch.
    step: int = 0
    rank: int = 0
    rows_by_rank: tuple[range, ...] = ()
    # One for each id, under `embedding_l2`.
    penalty_weights: torch.Tensor | None = None
    # Of a micro-batch: the batch that it is a part of.
    whole: "Batch | None" = None

    def feature(self, name: str) -> tuple[torch.Tensor, torch.Tensor]:
        """Return a feature's ids, and each row's number of them."""
        index = self.keys.index(name)
        return self.ids.split(self.ids_per_key)[index], self.lengths.view(len(self.keys), -1)[index]

    def padded(self, name: str, length: int) -> torch.Tensor:
        """Return a feature's ids as [rows, length], with NO_ID after each row's last."""
        ids, lengths = self.feature(name)
        mask = torch.arange(length, device=ids.device) < lengths[:, None]
        return ids.new_full(mask.shape, NO_ID).masked_scatter_(mask, ids)

    def micro_batch(self, index: int, count: int) -> Self:
        """Return one of `count` nearly equal parts. An empty one has the first row as filler."""
        rows_by_rank = tuple(split_rows(rows, count)[index] for rows in self.rows_by_rank)
        own = rows_by_rank[self.rank]
        first = own.start - self.rows_by_rank[self.rank].start if own else 0
        rows = slice(first, first + max(1, len(own)))
        lengths = self.lengths.view(len(self.keys), -1)
        is_in_part = torch.zeros_like(lengths, dtype=torch.bool)
        is_in_part[:, rows] = True
        is_kept = is_in_part.flatten().repeat_interleave(self.lengths)
        parts: dict[str, Any] = {
            name: tensor[is_kept] if name in _ONE_FOR_EACH_ID else tensor[rows]
            for name, tensor in self.tensors().items()
        }
        parts["lengths"] = lengths[:, rows].flatten()
        return replace(
            self,
            **parts,
            ids_per_key=lengths[:, rows].sum(dim=1).tolist(),
            real_rows=len(own),
            rows_by_rank=rows_by_rank,
            whole=self,
        )

    def seen(self) -> tuple[torch.Tensor, torch.Tensor] | None:
        return None if self.seen_pairs is None else (self.seen_pairs[0], self.seen_pairs[1])

    def tensors(self) -> dict[str, torch.Tensor]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, torch.Tensor)}

    def to(self, device: torch.device, non_blocking: bool = False) -> Self:
        moved: dict[str, Any] = {
            name: tensor.to(device, non_blocking=non_blocking)
            for name, tensor in self.tensors().items()
        }
        return replace(self, **moved)


@dataclass
class BatchLoader:
    """Iterates over one rank's batches for some steps."""

    config: Config
    rows: Rows
    sampler: GlobalBatchSampler
    steps: range
    rank: int
    world_size: int
    training: bool
    # Is applied to each batch.
    transform: Callable[[Batch], Batch] = lambda batch: batch
    _seconds: float = 0.0

    def __len__(self) -> int:
        return len(self.steps)

    def __iter__(self) -> Iterator[Batch]:
        for step in self.steps:
            started = time.perf_counter()
            global_rows = self.sampler.rows(step)
            batch = rank_batch(
                self.config, self.rows, global_rows, self.rank, self.world_size, self.training
            )
            batch = self.transform(replace(batch, step=step))
            self._seconds += time.perf_counter() - started
            yield batch

    def take_seconds(self) -> float:
        """Return the time spent on making batches since the last call."""
        seconds, self._seconds = self._seconds, 0.0
        return seconds


def rank_batch(
    config: Config,
    rows: Rows,
    global_batch: np.ndarray,
    rank: int,
    world_size: int,
    training: bool = True,
) -> Batch:
    """Make one rank's part of the global batch, which is given by its row numbers."""
    rows_by_rank = split_rows(range(len(global_batch)), world_size)
    local_batch = global_batch[rows_by_rank[rank].start : rows_by_rank[rank].stop]
    local_rows = rows.take(local_batch if len(local_batch) else global_batch[:1])
    batch = collate(config, local_rows, len(local_batch), len(global_batch), training)
    return replace(batch, rank=rank, rows_by_rank=rows_by_rank)


def split_rows(rows: range, count: int) -> tuple[range, ...]:
    """Cut rows into consecutive parts, of which the first may have one row more than the last."""
    size, longer_parts = divmod(len(rows), count)
    starts = [index * size + min(index, longer_parts) for index in range(count + 1)]
    return tuple(rows[start:stop] for start, stop in pairwise(starts))


def collate(config: Config, rows: Rows, real_rows: int, global_rows: int, training: bool) -> Batch:
    """Turn encoded rows into tensors. Missing ids are dropped, and so are those of a filler row."""
    is_real = real_rows > 0
    single_ids = np.ascontiguousarray(rows.matrices["ids"].T)
    is_present = (single_ids != MISSING) & is_real
    lengths = [is_present.ravel()]
    ids = [single_ids[is_present]]
    ids_per_key = is_present.sum(axis=1).tolist()
    weights: list[np.ndarray | None] = [None]

    bags_by_key = dict(rows.bags)
    for name, feature in config.history_features.items():
        bags_by_key[name] = _history(rows, feature.of, name, feature.max_length)
    for bags in bags_by_key.values():
        is_present = (bags.values != MISSING) & is_real
        present_before = np.concatenate([[0], np.cumsum(is_present)])
        lengths.append(np.diff(present_before[bags.offsets]))
        ids.append(bags.values[is_present])
        ids_per_key.append(len(ids[-1]))
        weights.append(None if bags.weights is None else bags.weights[is_present])

    sample_weights = rows.matrices.get("sample_weights")
    return Batch(
        keys=[*config.single_id_features, *bags_by_key],
        lengths=torch.from_numpy(np.concatenate(lengths, dtype=np.int32, casting="unsafe")),
        ids=torch.from_numpy(np.concatenate(ids)),
        ids_per_key=ids_per_key,
        numbers=torch.from_numpy(rows.matrices["numbers"]),
        labels=torch.from_numpy(rows.matrices["labels"]),
        groups=torch.from_numpy(rows.matrices["groups"]),
        real_rows=real_rows,
        global_rows=global_rows,
        seen_pairs=None if training else _seen_pairs(config, rows, real_rows),
        id_weights=_weights_or_ones(ids, weights),
        sample_weights=None if sample_weights is None else torch.from_numpy(sample_weights),
        raw=torch.from_numpy(rows.matrices["raw"]) if "raw" in rows.matrices else None,
    )


def _weights_or_ones(
    ids: list[np.ndarray], weights: list[np.ndarray | None]
) -> torch.Tensor | None:
    if all(part is None for part in weights):
        return None
    parts = [
        np.ones(len(part_ids), np.float32) if part is None else part
        for part_ids, part in zip(ids, weights, strict=True)
    ]
    return torch.from_numpy(np.concatenate(parts))


def _history(rows: Rows, id_feature: str, name: str | None, limit: int | None) -> Bags:
    """New rows may bring a history of their own, under the history feature's `name`."""
    if name in rows.bags:
        return rows.bags[name].newest(limit)
    starts, stops = rows.matrices["spans"].T
    return Bags.from_spans(rows.timelines[id_feature], starts, stops, limit)


def _seen_pairs(config: Config, rows: Rows, real_rows: int) -> torch.Tensor | None:
    task = config.retrieval
    if not (task and task.mask_seen):
        return None
    name = next((n for n, f in config.history_features.items() if f.of == task.item), None)
    seen = _history(rows, task.item, name, limit=None)
    pairs = np.stack([np.repeat(np.arange(len(rows)), seen.lengths), seen.values])
    return torch.from_numpy(pairs[:, (pairs[0] < real_rows) & (pairs[1] != MISSING)])
