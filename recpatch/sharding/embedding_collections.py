"""The config's id features as TorchRec tables, on the meta device."""

from functools import partial
from typing import Any

import torch
from torch import nn
from torchrec import (
    DataType,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    PoolingType,
)
from torchrec.modules import mc_embedding_modules, mc_modules

from recpatch.models.table_specs import TableSpec

_META = torch.device("meta")
_INITIALIZERS: dict[str, Any] = {
    "uniform": partial(nn.init.uniform_, a=-0.05, b=0.05),
    "normal": partial(nn.init.normal_, std=0.05),
    "xavier_uniform": nn.init.xavier_uniform_,
    "xavier_normal": nn.init.xavier_normal_,
    "zeros": nn.init.zeros_,
}


def build_collections(tables: list[TableSpec]) -> tuple[nn.ModuleDict, dict[str, nn.Parameter]]:
    """The collections, and each table's weight by the table's name."""
    collections, weights = nn.ModuleDict(), {}
    for name in dict.fromkeys(table.collection for table in tables):
        members = [table for table in tables if table.collection == name]
        configs, first = list(map(_table_config, members)), members[0]
        if first.has_sequences:
            lookups = EmbeddingCollection(configs, device=_META)
        else:
            lookups = EmbeddingBagCollection(configs, first.has_weights, device=_META)
        for table, weight in zip(members, lookups.parameters(), strict=True):
            weights[table.name] = weight.requires_grad_(not table.config.frozen)
        collections[name] = (
            _with_id_maps(lookups, members, configs) if first.config.zch else lookups
        )
    return collections, weights


def _with_id_maps(lookups: nn.Module, tables: list[TableSpec], configs: list[Any]) -> nn.Module:
    id_maps = mc_modules.ManagedCollisionCollection(
        {t.name: _id_map(t.config) for t in tables}, configs
    )
    if tables[0].has_sequences:
        return mc_embedding_modules.ManagedCollisionEmbeddingCollection(lookups, id_maps)
    return mc_embedding_modules.ManagedCollisionEmbeddingBagCollection(lookups, id_maps)


def _id_map(feature: Any) -> nn.Module:
    policy = (
        mc_modules.LRU_EvictionPolicy
        if feature.eviction == "lru"
        else mc_modules.LFU_EvictionPolicy
    )
    admits = partial(_seen_often_enough, feature.admit_after) if feature.admit_after else None
    return mc_modules.MCHManagedCollisionModule(
        feature.zch, _META, policy(threshold_filtering_func=admits), feature.evict_every or 1
    )


def _seen_often_enough(least: int, counts: torch.Tensor) -> tuple[torch.Tensor, int]:
    return counts >= least, least


def _table_config(table: TableSpec) -> Any:
    is_real_column = torch.arange(table.padded_width, device="cpu") < table.width
    shared = {
        "name": table.name,
        "feature_names": table.readers,
        "num_embeddings": table.rows,
        "embedding_dim": table.padded_width,
        "data_type": DataType.FP16 if table.config.dtype == "fp16" else DataType.FP32,
        "init_fn": partial(_initialize, table.config.init or "uniform", is_real_column),
    }
    if table.has_sequences:
        return EmbeddingConfig(**shared)
    return EmbeddingBagConfig(pooling=PoolingType[table.config.pooling.upper()], **shared)


@torch.no_grad()
def _initialize(kind: str, is_real_column: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    if weight.numel():
        _INITIALIZERS[kind](weight)
    # Stock TorchRec, which `verify --stock` runs, hands over shards of any width.
    has_whole_rows = weight.shape[-1] == len(is_real_column)
    return weight.mul_(is_real_column.to(weight.device)) if has_whole_rows else weight
