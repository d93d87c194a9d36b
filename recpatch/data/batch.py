"""One rank's part of a step, as tensors."""

from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
import torch

from recpatch.config.schema.features import HistoryFeature
from recpatch.config.schema.root import Config
from recpatch.data.columns.ids import MISSING
from recpatch.data.rows import Bags, Rows

NO_ID = int(MISSING)


@dataclass(frozen=True)
class Batch:
    # The id features, and for each in turn its rows' counts of ids and the ids.
    keys: list[str]
    lengths: torch.Tensor
    ids: torch.Tensor
    ids_per_key: list[int]
    numbers: torch.Tensor
    labels: torch.Tensor
    groups: torch.Tensor
    # A rank without rows gets one that weighs nothing, so that no model sees an empty batch.
    real_rows: int
    global_rows: int
    # [2, pairs]: a row, and an item that its user has had. Only for masking those in evaluation.
    seen_pairs: torch.Tensor | None = None
    # One for each id, if any feature has them.
    id_weights: torch.Tensor | None = None
    sample_weights: torch.Tensor | None = None

    def feature(self, name: str) -> tuple[torch.Tensor, torch.Tensor]:
        """Its ids, and each row's count of them."""
        index = self.keys.index(name)
        return self.ids.split(self.ids_per_key)[index], self.lengths.view(len(self.keys), -1)[index]

    def padded(self, name: str, length: int) -> torch.Tensor:
        """[rows, length], with NO_ID after each row's ids."""
        ids, lengths = self.feature(name)
        mask = torch.arange(length, device=ids.device) < lengths[:, None]
        return ids.new_full(mask.shape, NO_ID).masked_scatter_(mask, ids)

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


def rank_batch(
    config: Config, rows: Rows, chosen: np.ndarray, rank: int, ranks: int, training: bool = True
) -> Batch:
    """The share of `rank` in the global batch made of the `chosen` rows."""
    share = np.array_split(chosen, ranks)[rank]
    taken = rows.take(share if len(share) else chosen[:1])
    return collate(config, taken, len(share), len(chosen), training)


def collate(config: Config, taken: Rows, real_rows: int, global_rows: int, training: bool) -> Batch:
    single = np.ascontiguousarray(taken.matrices["ids"].T)
    present = (single != MISSING) & (real_rows > 0)
    lengths, ids = [present.ravel()], [single[present]]
    ids_per_key = present.sum(axis=1).tolist()
    weights: list[np.ndarray | None] = [None]
    bags_by_key = taken.bags | _histories(config, taken)
    for bags in bags_by_key.values():
        present = (bags.values != MISSING) & (real_rows > 0)
        lengths.append(np.diff(np.concatenate([[0], np.cumsum(present)])[bags.offsets]))
        ids.append(bags.values[present])
        ids_per_key.append(len(ids[-1]))
        weights.append(None if bags.weights is None else bags.weights[present])
    sample_weights = taken.matrices.get("sample_weights")
    return Batch(
        keys=[*config.single_id_features, *bags_by_key],
        lengths=torch.from_numpy(np.concatenate(lengths, dtype=np.int32, casting="unsafe")),
        ids=torch.from_numpy(np.concatenate(ids)),
        ids_per_key=ids_per_key,
        numbers=torch.from_numpy(taken.matrices["numbers"]),
        labels=torch.from_numpy(taken.matrices["labels"]),
        groups=torch.from_numpy(taken.matrices["groups"]),
        real_rows=real_rows,
        global_rows=global_rows,
        seen_pairs=None if training else _seen_pairs(config, taken, real_rows),
        id_weights=_all_weights(ids, weights),
        sample_weights=None if sample_weights is None else torch.from_numpy(sample_weights),
    )


def _all_weights(ids: list[np.ndarray], weights: list[np.ndarray | None]) -> torch.Tensor | None:
    if all(part is None for part in weights):
        return None
    parts = [
        np.ones(len(of), np.float32) if w is None else w for of, w in zip(ids, weights, strict=True)
    ]
    return torch.from_numpy(np.concatenate(parts))


def _histories(config: Config, rows: Rows) -> dict[str, Bags]:
    return {
        name: _earlier(rows, feature.of, feature.max_length, name)
        for name, feature in config.sequence_features.items()
        if isinstance(feature, HistoryFeature)
    }


def _earlier(rows: Rows, feature: str, last: int | None, history: str | None) -> Bags:
    """New rows may bring a history of their own, under that feature's name."""
    if given := rows.bags.get(history or ""):
        return Bags.between(given.values, given.offsets[:-1], given.offsets[1:], last)
    spans = rows.matrices["spans"]
    return Bags.between(rows.timelines[feature], spans[:, 0], spans[:, 1], last)


def _seen_pairs(config: Config, rows: Rows, real_rows: int) -> torch.Tensor | None:
    task = config.retrieval
    if not (task and task.mask_seen):
        return None
    of_item = (
        n for n, f in config.sequence_features.items() if f.type == "history" and f.of == task.item
    )
    seen = _earlier(rows, task.item, None, next(of_item, None))
    pairs = np.stack([np.repeat(np.arange(len(rows)), seen.lengths), seen.values])
    return torch.from_numpy(pairs[:, (pairs[0] < real_rows) & (pairs[1] != MISSING)])
