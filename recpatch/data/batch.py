"""One rank's part of a step, as tensors."""

from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
import torch

from recpatch.config.schema import Config
from recpatch.data.ids import MISSING
from recpatch.data.parsing import single_id_features
from recpatch.data.rows import Rows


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

    def tensors(self) -> dict[str, torch.Tensor]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, torch.Tensor)}

    def to(self, device: torch.device, non_blocking: bool = False) -> Self:
        moved: dict[str, Any] = {
            name: tensor.to(device, non_blocking=non_blocking)
            for name, tensor in self.tensors().items()
        }
        return replace(self, **moved)


def make_batch(config: Config, rows: Rows, chosen: np.ndarray, rank: int, ranks: int) -> Batch:
    """The share of `rank` in the global batch made of the `chosen` rows."""
    share = np.array_split(chosen, ranks)[rank]
    taken = rows.take(share if len(share) else chosen[:1])

    single = np.ascontiguousarray(taken.matrices["ids"].T)
    present = (single != MISSING) & (len(share) > 0)
    lengths, ids = [present.ravel()], [single[present]]
    ids_per_key = present.sum(axis=1).tolist()
    for bags in taken.bags.values():
        present = (bags.values != MISSING) & (len(share) > 0)
        lengths.append(np.diff(np.concatenate([[0], np.cumsum(present)])[bags.offsets]))
        ids.append(bags.values[present])
        ids_per_key.append(len(ids[-1]))
    return Batch(
        keys=[*single_id_features(config), *taken.bags],
        lengths=torch.from_numpy(np.concatenate(lengths, dtype=np.int32, casting="unsafe")),
        ids=torch.from_numpy(np.concatenate(ids)),
        ids_per_key=ids_per_key,
        numbers=torch.from_numpy(taken.matrices["numbers"]),
        labels=torch.from_numpy(taken.matrices["labels"]),
        groups=torch.from_numpy(taken.matrices["groups"]),
        real_rows=len(share),
        global_rows=len(chosen),
    )
