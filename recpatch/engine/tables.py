"""The config's id features as TorchRec tables, on the meta device."""

from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import quote

import torch
from torch import nn
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    PoolingType,
)
from torchrec.modules.mc_embedding_modules import (
    ManagedCollisionEmbeddingBagCollection,
    ManagedCollisionEmbeddingCollection,
)
from torchrec.modules.mc_modules import (
    LFU_EvictionPolicy,
    ManagedCollisionCollection,
    MCHManagedCollisionModule,
)

from recpatch.config.features import IdFeature
from recpatch.config.schema import Config
from recpatch.data.encoder import Encoder
from recpatch.models.building import model_class
from recpatch.models.contract import ModelSpec

_META = torch.device("meta")
_INIT_RANGE = 0.05


@dataclass(frozen=True)
class Table:
    feature: str
    config: IdFeature
    rows: int
    # The columns that the model sees.
    width: int
    # The sequence features that share it.
    sequences: tuple[str, ...]

    @property
    def name(self) -> str:
        # A module's name may hold no dot, nor be that of a method such as `items`.
        return "t_" + quote(self.feature, safe="").replace(".", "%2E")

    @property
    def padded_width(self) -> int:
        """FBGEMM wants multiples of 4. The padding starts at zero and stays there."""
        return -(-self.width // 4) * 4


def describe_tables(config: Config, encoder: Encoder, spec: ModelSpec) -> list[Table]:
    if getattr(model_class(config), "has_own_table", False):
        return []
    return [
        Table(
            name,
            feature,
            encoder.table_rows(name),
            spec.embedding_dims[name],
            tuple(other for other, sequence in spec.sequences.items() if sequence.of == name),
        )
        for name, feature in config.id_features.items()
    ]


def build_collections(tables: list[Table]) -> nn.ModuleDict:
    groups: dict[str, list[Table]] = {}
    for index, table in enumerate(tables):
        kind = "zch" if table.config.zch else "plain"
        # A collection of sequences takes only tables of one width.
        groups.setdefault(f"{kind}_sequences_{index}" if table.sequences else kind, []).append(
            table
        )
    return nn.ModuleDict({name: _collection(group) for name, group in groups.items()})


def _collection(tables: list[Table]) -> nn.Module:
    configs, is_pooled = list(map(_table_config, tables)), not tables[0].sequences
    lookups = (EmbeddingBagCollection if is_pooled else EmbeddingCollection)(configs, device=_META)
    if not tables[0].config.zch:
        return lookups
    id_maps = {
        table.name: MCHManagedCollisionModule(
            table.rows, _META, LFU_EvictionPolicy(), eviction_interval=1
        )
        for table in tables
    }
    managed = (
        ManagedCollisionEmbeddingBagCollection if is_pooled else ManagedCollisionEmbeddingCollection
    )
    return managed(lookups, ManagedCollisionCollection(id_maps, configs))


def _table_config(table: Table) -> Any:
    shared = {
        "name": table.name,
        "feature_names": [table.feature, *table.sequences],
        "num_embeddings": table.rows,
        "embedding_dim": table.padded_width,
        "init_fn": partial(_initialize, torch.arange(table.padded_width) < table.width),
    }
    if table.sequences:
        return EmbeddingConfig(**shared)
    return EmbeddingBagConfig(pooling=PoolingType[table.config.pooling.upper()], **shared)


@torch.no_grad()
def _initialize(is_real_column: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    weight.uniform_(-_INIT_RANGE, _INIT_RANGE)
    # Stock TorchRec, which `verify --stock` runs, hands over shards of any width.
    has_whole_rows = weight.shape[-1] == len(is_real_column)
    return weight.mul_(is_real_column.to(weight.device)) if has_whole_rows else weight
