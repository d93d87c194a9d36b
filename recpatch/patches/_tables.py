"""One view of the tables of a bag or a sequence collection, sharded or not."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


@dataclass(frozen=True)
class LocalShard:
    """The part of a table that this rank holds, and the kernel that looks it up."""

    table: Any
    kernel: Any
    index: int

    @property
    def rows(self) -> slice:
        return self._span(0, self.table.local_rows)

    @property
    def columns(self) -> slice:
        return self._span(1, self.table.local_cols)

    @property
    def weights(self) -> torch.Tensor:
        # `.data`, so that a write does not invalidate a backward pass that is still to come.
        return self.kernel.split_embedding_weights()[self.index].data

    def _span(self, axis: int, size: int) -> slice:
        placed = self.table.local_metadata
        start = placed.shard_offsets[axis] if placed else 0
        return slice(start, start + size)


def lookups(sharded: Any) -> Iterator[Any]:
    for lookup in sharded._lookups:
        yield lookup.module if isinstance(lookup, DistributedDataParallel) else lookup


def local_shards(sharded: Any) -> dict[str, list[LocalShard]]:
    shards: dict[str, list[LocalShard]] = {}
    for kernel in (kernel for lookup in lookups(sharded) for kernel in lookup._emb_modules):
        for index, table in enumerate(kernel._config.embedding_tables):
            shards.setdefault(table.name, []).append(LocalShard(table, kernel, index))
    return shards


def shardings(sharded: Any) -> list[Any]:
    if hasattr(sharded, "_embedding_shardings"):
        return sharded._embedding_shardings
    return list(sharded._sharding_type_to_sharding.values())


def placed_tables(sharding: Any) -> list[Any]:
    """Every rank's shards under one sharding, which every rank knows."""
    groups_per_rank = sharding._grouped_embedding_configs_per_rank
    return [t for groups in groups_per_rank for group in groups for t in group.embedding_tables]


def sharded_table_config(sharded: Any, name: str) -> Any:
    """Return a table's config after sharding, which has its `fused_params`, on any rank."""
    tables = (table for sharding in shardings(sharded) for table in placed_tables(sharding))
    return next(table for table in tables if table.name == name)


def frozen_names(unsharded: Any) -> frozenset[str]:
    tables = table_modules(unsharded).items()
    return frozenset(name for name, table in tables if not table.weight.requires_grad)


def table_configs(collection: Any) -> list[Any]:
    return getattr(collection, "_embedding_bag_configs", None) or collection._embedding_configs


def table_modules(collection: Any) -> Any:
    """The modules that hold each table's `weight`."""
    is_pooled = hasattr(collection, "_embedding_bag_configs")
    return collection.embedding_bags if is_pooled else collection.embeddings


def weight_key(path: str, collection: Any, table: str) -> str:
    """In the state dict of a model that has `collection` at `path`."""
    kind = "embedding_bags" if hasattr(collection, "_embedding_bag_configs") else "embeddings"
    return f"{path}.{kind}.{table}.weight".lstrip(".")


def holds_values(sharded: Any) -> bool:
    """False for a module that was sharded only to look at its structure."""
    group = sharded._env.process_group
    on_meta = sharded._device is not None and sharded._device.type == "meta"
    return group is not None and dist.get_backend(group) != "fake" and not on_meta


def broadcast_from_first_rank(tensor: torch.Tensor, sharded: Any) -> None:
    group = sharded._env.process_group
    dist.broadcast(tensor, dist.get_global_rank(group, 0), group)


@contextmanager
def overridden(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
