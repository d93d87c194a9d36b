"""Have TorchRec's planner place the tables, within what the config asks for."""

import os
from typing import Any

import torch
from torch import nn
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.mc_embedding import ManagedCollisionEmbeddingCollectionSharder
from torchrec.distributed.mc_embeddingbag import ManagedCollisionEmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.proposers import GreedyProposer, UniformProposer
from torchrec.distributed.planner.stats import NoopEmbeddingStats
from torchrec.distributed.planner.types import PlannerError
from torchrec.distributed.types import ShardingPlan

from recpatch.config.schema import Config
from recpatch.distributed.world import World
from recpatch.engine.tables import Table
from recpatch.errors import UserError


class _BagSharder(EmbeddingBagCollectionSharder):
    def sharding_types(self, compute_device_type: str) -> list[str]:
        # A CPU runs row-wise tables correctly; the planner just does not offer them there.
        return list({*super().sharding_types(compute_device_type), "row_wise"})


def make_sharders(fused_params: dict[str, Any]) -> list[Any]:
    bags, sequences = (
        _BagSharder(fused_params=fused_params),
        EmbeddingCollectionSharder(fused_params),
    )
    return [
        bags,
        sequences,
        ManagedCollisionEmbeddingBagCollectionSharder(bags),
        ManagedCollisionEmbeddingCollectionSharder(sequences),
    ]


def topology_of(world: World) -> Topology:
    on_gpu = world.device.type == "cuda"
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return Topology(
        world_size=world.size,
        local_world_size=world.local_size,
        compute_device=world.device.type,
        hbm_cap=torch.cuda.get_device_properties(world.device).total_memory if on_gpu else None,
        ddr_cap=memory // world.local_size,
    )


def make_plan(
    config: Config, tables: list[Table], model: nn.Module, sharders: list[Any], topology: Topology
) -> ShardingPlan:
    if not tables:
        return ShardingPlan({})
    planner = EmbeddingShardingPlanner(
        topology,
        batch_size=-(-config.train.batch_size // topology.world_size),
        constraints={table.name: _constraints(config, table, topology) for table in tables},
        # The default also tries up to 10,000 combinations, which takes longer than small runs do.
        proposer=[GreedyProposer(), GreedyProposer(use_depth=False), UniformProposer()],
        stats=NoopEmbeddingStats(),
    )
    try:
        return planner.plan(model, sharders)
    except PlannerError:
        sizes = ", ".join(f"{t.feature}: {t.rows:,} rows of {t.width}" for t in tables)
        storage = topology.devices[0].storage
        raise UserError(
            f"the tables ({sizes}) and their optimizer state do not fit on {topology.world_size} "
            f"ranks with {(storage.hbm or storage.ddr) / 2**30:.1f} GiB each"
        ) from None


def sharding_types(plan: ShardingPlan, tables: list[Table]) -> dict[str, str]:
    placed = {name: entry for module in plan.plan.values() for name, entry in module.items()}
    return {table.feature: placed[table.name].sharding_type for table in tables}


def _constraints(config: Config, table: Table, topology: Topology) -> ParameterConstraints:
    ranks, kinds = topology.world_size, ["table_wise", "row_wise"]
    if topology.compute_device == "cuda":
        kinds.append("data_parallel")
        # Row-wise Adagrad would keep one sum for each shard of a row, and so learn differently.
        if config.train.sparse_optimizer.type != "rowwise_adagrad":
            kinds.append("column_wise")
    if table.config.zch:
        # Rows are dealt out in equal blocks, and each shard keeps one for ids without a row.
        if table.rows - -(-table.rows // ranks) * (ranks - 1) < 2:
            problem = f"{table.rows} rows are too few for {ranks} ranks; give it {ranks**2 + ranks}"
            raise config.mistake(("features", table.feature, "zch"), problem)
        kinds = ["row_wise"]
    elif table.feature in config.sharding:
        kinds = [config.sharding[table.feature]]
    return ParameterConstraints(
        sharding_types=kinds,
        compute_kernels=["fused", "dense"],
        min_partition=_shard_width(table.padded_width, ranks),
    )


def _shard_width(columns: int, ranks: int) -> int:
    """The widest equal column shards, in multiples of 4, that reach as many ranks as they can."""
    return max((w for w in range(4, columns // ranks + 1, 4) if columns % w == 0), default=4)
