"""Small TorchRec collections under hand-built plans."""

from dataclasses import dataclass, field

import pytest
import torch
import torch.distributed as dist
import torchrec
from fbgemm_gpu import split_table_batched_embeddings_ops_training as kernels
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torchrec.distributed import sharding_plan as placing
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.mc_embedding import ManagedCollisionEmbeddingCollectionSharder
from torchrec.distributed.mc_embeddingbag import ManagedCollisionEmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan
from torchrec.modules import mc_embedding_modules, mc_modules

from recpatch.model_parallel.wrapper import DistributedModelParallel

CPU, META = torch.device("cpu"), torch.device("meta")
RATE = 0.1
FREE = 2**63 - 1


@dataclass
class Table:
    name: str
    features: list
    sharding: str = "row_wise"
    pooling: str | None = "sum"  # None makes it a table of sequences.
    rows: int = 12
    dim: int = 8
    options: dict = field(default_factory=dict)

    def config(self):
        shared = {"name": self.name, "feature_names": list(self.features), **self.options}
        if self.pooling is None:
            return torchrec.EmbeddingConfig(self.rows, self.dim, **shared)
        pooling = torchrec.PoolingType[self.pooling.upper()]
        return torchrec.EmbeddingBagConfig(self.rows, self.dim, pooling=pooling, **shared)

    def placement(self, index):
        ranks = dist.get_world_size()
        return {
            "table_wise": placing.table_wise(rank=index % ranks),
            "row_wise": placing.row_wise(),
            "column_wise": placing.column_wise(ranks=[index % ranks, (index + 1) % ranks]),
            "data_parallel": placing.data_parallel(),
            "table_row_wise": placing.table_row_wise(host_index=0),
            "grid": placing.grid_shard(host_indexes=[0]),
        }[self.sharding]


def collection(tables, weighted=False, device=META):
    configs = [table.config() for table in tables]
    if tables[0].pooling is None:
        return torchrec.EmbeddingCollection(configs, device)
    return torchrec.EmbeddingBagCollection(configs, weighted, device)


def zch_collection(tables, weighted=False, device=META, policy=None, interval=1, **options):
    inner = collection(tables, weighted, device)
    id_maps = {
        table.name: mc_modules.MCHManagedCollisionModule(
            table.rows, device, policy or mc_modules.LFU_EvictionPolicy(), interval, **options
        )
        for table in tables
    }
    if tables[0].pooling is None:
        collisions = mc_modules.ManagedCollisionCollection(id_maps, inner.embedding_configs())
        return mc_embedding_modules.ManagedCollisionEmbeddingCollection(inner, collisions)
    collisions = mc_modules.ManagedCollisionCollection(id_maps, inner.embedding_bag_configs())
    return mc_embedding_modules.ManagedCollisionEmbeddingBagCollection(inner, collisions)


class Lookup(torch.nn.Module):
    """Features in, and a tensor for each output key out."""

    def __init__(self, tables):
        super().__init__()
        self.tables = tables
        self.unpack = Unpack()

    def forward(self, features):
        return self.unpack(self.tables(features))


class Unpack(torch.nn.Module):
    def forward(self, found):
        found = found[0] if isinstance(found, tuple) else found
        found = found.wait() if hasattr(found, "wait") else found
        if isinstance(found, dict):
            return {key: jagged.values() for key, jagged in found.items()}
        return found.to_dict()


def skip_without_sequence_kernel():
    table = 3, 4, kernels.EmbeddingLocation.HOST, kernels.ComputeDevice.CPU
    kernel = kernels.SplitTableBatchedEmbeddingBagsCodegen(
        [table], pooling_mode=kernels.PoolingMode.NONE
    )
    if len(kernel(torch.tensor([0, 1]), torch.tensor([0, 2]))) != 2:
        pytest.skip("this FBGEMM has no fused CPU kernel for sequences")


def plan_for(module, tables, kernel="fused", **fused_params):
    """The `plan` and the `sharders` of a Lookup around `module`."""
    fused_params = {"learning_rate": RATE, **fused_params}
    is_zch = hasattr(module, "_managed_collision_collection")
    if tables[0].pooling is None:
        if any(table.sharding != "data_parallel" for table in tables):
            skip_without_sequence_kernel()
        sharder = EmbeddingCollectionSharder(fused_params)
        sharder = ManagedCollisionEmbeddingCollectionSharder(sharder) if is_zch else sharder
    else:
        sharder = EmbeddingBagCollectionSharder(fused_params)
        sharder = ManagedCollisionEmbeddingBagCollectionSharder(sharder) if is_zch else sharder
    placements = {table.name: table.placement(index) for index, table in enumerate(tables)}
    plan = placing.construct_module_sharding_plan(module, placements, sharder, device_type="cpu")
    for table in tables:
        if kernel and table.sharding != "data_parallel":
            plan[table.name].compute_kernel = kernel
    return {"plan": ShardingPlan({"tables": plan}), "sharders": [sharder]}


def shard(module, tables, **fused_params):
    planned = plan_for(module, tables, **fused_params)
    return DistributedModelParallel(Lookup(module), device=CPU, **planned)


def jagged(bags, weights=None, inverse=None):
    """`bags` and `weights` map each key to a list for each row. `inverse` makes it variable."""
    variable = {}
    if inverse:
        variable["stride_per_key_per_rank"] = [[len(rows)] for rows in bags.values()]
        indices = torch.tensor(list(inverse.values()), dtype=torch.int64)
        variable["inverse_indices"] = list(inverse), indices

    def flat(lists, dtype):
        return torch.tensor([x for key in bags for row in lists[key] for x in row], dtype=dtype)

    return torchrec.KeyedJaggedTensor(
        keys=list(bags),
        values=flat(bags, torch.int64),
        weights=flat(weights, torch.float32) if weights else None,
        lengths=torch.tensor([len(row) for rows in bags.values() for row in rows]).int(),
        **variable,
    )


def _local_parts(model, suffix):
    (value,) = (value for key, value in model.state_dict().items() if key.endswith(f".{suffix}"))
    if not isinstance(value, ShardedTensor):
        return value, [(value, tuple(map(slice, value.shape)))]
    return value, [
        (
            part.tensor,
            tuple(
                slice(at, at + n) for at, n in zip(part.metadata.shard_offsets, part.tensor.shape)
            ),
        )
        for part in value.local_shards()
    ]


def whole(model, suffix):
    """Collective: the state entry that ends in `suffix`, put together from all ranks."""
    value, parts = _local_parts(model, suffix)
    result = torch.zeros(value.size(), dtype=value.dtype)
    for part, where in parts:
        result[where] = part.detach()
    if isinstance(value, ShardedTensor):
        dist.all_reduce(result)
    return result


def overwrite(model, table, values):
    for part, where in _local_parts(model, f"{table.name}.weight")[1]:
        part.data.copy_(values[where])


def row_numbers(table):
    """Values that can be checked by eye: row r holds r."""
    return torch.arange(table.rows).float()[:, None].repeat(1, table.dim)


def zch_rows(model, table):
    """Collective: the row of each id that has one."""
    ids = whole(model, f"{table.name}._mch_sorted_raw_ids").tolist()
    rows = whole(model, f"{table.name}._mch_remapped_ids_mapping").tolist()
    return {raw: row for raw, row in zip(ids, rows) if raw != FREE}
