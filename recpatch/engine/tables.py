"""The config's id features as TorchRec tables, on the meta device."""

from dataclasses import dataclass
from functools import partial
from urllib.parse import quote

import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, PoolingType
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec.modules.mc_modules import (
    LFU_EvictionPolicy,
    ManagedCollisionCollection,
    MCHManagedCollisionModule,
)

from recpatch.config.features import IdFeature
from recpatch.config.schema import Config
from recpatch.data.encoder import Encoder
from recpatch.models.building import model_class

_META = torch.device("meta")
_INIT_RANGE = 0.05


@dataclass(frozen=True)
class Table:
    feature: str
    config: IdFeature
    rows: int
    # The columns that the model sees.
    width: int

    @property
    def name(self) -> str:
        # A module's name may hold no dot, nor be that of a method such as `items`.
        return "t_" + quote(self.feature, safe="").replace(".", "%2E")

    @property
    def padded_width(self) -> int:
        """FBGEMM wants multiples of 4. The padding starts at zero and stays there."""
        return -(-self.width // 4) * 4


def describe_tables(config: Config, encoder: Encoder) -> list[Table]:
    width = config.model.embedding_dim + getattr(model_class(config), "extra_columns", 0)
    return [
        Table(name, feature, encoder.table_rows(name), width)
        for name, feature in config.id_features.items()
    ]


def build_collections(tables: list[Table]) -> nn.ModuleDict:
    collections = nn.ModuleDict()
    if plain := [table for table in tables if not table.config.zch]:
        collections["plain"] = _bags(plain)
    if zch := [table for table in tables if table.config.zch]:
        bags = _bags(zch)
        id_maps = {
            table.name: MCHManagedCollisionModule(
                table.rows, _META, LFU_EvictionPolicy(), eviction_interval=1
            )
            for table in zch
        }
        collisions = ManagedCollisionCollection(id_maps, bags.embedding_bag_configs())
        collections["zch"] = ManagedCollisionEmbeddingBagCollection(bags, collisions)
    return collections


def _bags(tables: list[Table]) -> EmbeddingBagCollection:
    configs = [
        EmbeddingBagConfig(
            name=table.name,
            feature_names=[table.feature],
            num_embeddings=table.rows,
            embedding_dim=table.padded_width,
            pooling=PoolingType[table.config.pooling.upper()],
            init_fn=partial(_initialize, torch.arange(table.padded_width) < table.width),
        )
        for table in tables
    ]
    return EmbeddingBagCollection(configs, device=_META)


@torch.no_grad()
def _initialize(is_real_column: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    weight.uniform_(-_INIT_RANGE, _INIT_RANGE)
    # Stock TorchRec, which `verify --stock` runs, hands over shards of any width.
    has_whole_rows = weight.shape[-1] == len(is_real_column)
    return weight.mul_(is_real_column.to(weight.device)) if has_whole_rows else weight
