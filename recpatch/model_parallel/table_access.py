"""What the trainer needs from inside tables: their optimizer, their rows and their id maps."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from recpatch.patches.internal.tables import local_shards


def set_fused_params(weight: Any, params: dict[str, Any]) -> None:
    """For one table, where a sharder's `fused_params` are for all. Set before sharding."""
    weight._optimizer_kwargs, weight._optimizer_classes = [params], [None]


def write_table_rows(
    collection: Any, table: str, rows: torch.Tensor, vectors: torch.Tensor
) -> None:
    """Set the first columns of those of `rows` that this rank holds."""
    for shard in local_shards(collection).get(table, ()):
        held = (rows >= shard.rows.start) & (rows < shard.rows.stop)
        part = vectors[held][:, shard.columns].to(shard.weights)
        shard.weights[(rows[held] - shard.rows.start).to(part.device), : part.shape[1]] = part


def id_maps(root: nn.Module) -> Iterator[tuple[str, Any]]:
    for module in root.modules():
        yield from getattr(module, "_managed_collision_modules", {}).items()
