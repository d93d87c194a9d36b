"""Have TorchRec's planner place the tables, within what the config asks for."""

import math
from typing import Any, NamedTuple

import torch
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fbgemm_qcomm_codec import (
    CommType,
    QCommsConfig,
    get_qcomm_codecs_registry,
)
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.proposers import GreedyProposer, UniformProposer
from torchrec.distributed.planner.stats import NoopEmbeddingStats
from torchrec.distributed.planner.types import PlannerError
from torchrec.distributed.types import CacheParams, ShardingPlan

from recpatch.config.root import Config
from recpatch.distributed.world import World
from recpatch.errors import UserError
from recpatch.models.table_specs import TableSpec
from recpatch.sharding.memory_estimate import (
    id_map_bytes,
    machine_memory,
    rank_memory,
    table_bytes,
)
from recpatch.sharding.network import Network
from recpatch.sharding.size_check import GIB, DataSizes

# No memory holds this many, and far more would overflow the planner's floats.
_MAX_PLANNED_ROWS = 2**60
# No feature's own `dim` is larger. A wider table is blamed for its width, and not for its rows.
_WIDE_TABLE = 4096


class _BagSharder(EmbeddingBagCollectionSharder):
    def sharding_types(self, compute_device_type: str) -> list[str]:
        # A CPU runs these correctly; the planner just does not offer them there.
        return sorted({*super().sharding_types(compute_device_type), "row_wise", "table_row_wise"})


def make_sharders(config: Config, device: torch.device) -> list[Any]:
    codecs = None
    if config.train.all_to_all != "fp32":
        # Gradients of a mean over a large batch would vanish in fp16, and gloo has no bf16.
        backward = CommType.BF16 if device.type == "cuda" else CommType.FP32
        precisions = QCommsConfig(CommType(config.train.all_to_all), backward)
        codecs = get_qcomm_codecs_registry(precisions, device=device)
    bags = _BagSharder(qcomm_codecs_registry=codecs)
    sequences = EmbeddingCollectionSharder(qcomm_codecs_registry=codecs)
    return [bags, sequences]


def topology_of(world: World) -> Topology:
    on_gpu = world.device.type == "cuda"
    return Topology(
        world_size=world.size,
        local_world_size=world.local_size,
        compute_device=world.device.type,
        hbm_cap=torch.cuda.get_device_properties(world.device).total_memory if on_gpu else None,
        ddr_cap=machine_memory() // world.local_size,
    )


def make_plan(
    config: Config,
    tables: list[TableSpec],
    model: Network,
    sharders: list[Any],
    topology: Topology,
) -> ShardingPlan:
    """Place the tables, or raise UserError if they do not fit."""
    if not tables:
        return ShardingPlan({})
    world_size, memory = topology.world_size, rank_memory(topology)
    on_gpus = topology.compute_device == "cuda"
    sizes = [table_bytes(config, t, t.rows, t.padded_width, is_cached=on_gpus) for t in tables]
    # On CPUs a smaller table stays whole, since row-wise sharding has every rank send all its sums.
    small_table_bytes = (memory - sum(sizes) / world_size) / 16
    constraints = {
        table.name: _constraints(config, table, topology, is_small=size < small_table_bytes)
        for table, size in zip(tables, sizes, strict=True)
    }
    if sum(sizes) > (memory - id_map_bytes(tables)) * world_size:
        raise _too_large_error(config, tables, sizes, topology)

    def plan_for(rows: int) -> ShardingPlan | None:
        planner = EmbeddingShardingPlanner(
            topology,
            batch_size=math.ceil(rows / world_size),
            constraints=constraints,
            # The default also tries up to 10,000 combinations, which takes longer than small runs.
            proposer=[GreedyProposer(), GreedyProposer(use_depth=False), UniformProposer()],
            stats=NoopEmbeddingStats(),
        )
        try:
            return planner.plan(model, sharders)
        except PlannerError:
            return None

    # The planner reserves memory for a whole batch, but no batch has more rows than the data.
    batch_size = config.train.batch_size
    rows = min(batch_size, DataSizes.of(model.objective.encoder).rows)
    plan = plan_for(min(batch_size, _MAX_PLANNED_ROWS)) or plan_for(rows)
    if plan is None and plan_for(1):
        problem = (
            f"too large: the tables fit, but not with the lookups of {rows:,} rows beside them"
        )
        raise config.error(("train", "batch_size"), problem)
    if plan is None:
        raise _too_large_error(config, tables, sizes, topology)
    if max(bytes_by_rank(config, tables, plan, world_size)) > memory:
        raise _too_large_error(config, tables, sizes, topology)
    _sort_equal_tables_by_rank(tables, plan)
    return plan


def _too_large_error(
    config: Config, tables: list[TableSpec], sizes: list[int], topology: Topology
) -> UserError:
    largest = sorted(zip(sizes, tables, strict=True), key=lambda pair: -pair[0])[:5]
    listed = "; ".join(
        f"{table.feature}: {table.rows:,} rows of {table.width}, {size / GIB:,.2f} GiB"
        for size, table in largest
    )
    id_maps = id_map_bytes(tables)
    problem = (
        f"the tables do not fit on {topology.world_size} ranks with "
        f"{rank_memory(topology) / GIB:.2f} GiB each. With their optimizer state they take "
        f"{sum(sizes) / GIB:,.2f} GiB ({listed})"
        + (f", and the ZCH tables' ids {id_maps / GIB:,.2f} GiB on every rank" if id_maps else "")
    )
    _, table = largest[0]
    if config.dim_of(table.feature) > _WIDE_TABLE:
        return config.error(("model", "embedding_dim"), f"too large: {problem}")
    return UserError(problem)


def _sort_equal_tables_by_rank(tables: list[TableSpec], plan: ShardingPlan) -> None:
    """Swap the ranks of equal tables, so that their embeddings arrive in the features' order."""
    groups: dict[Any, list[Any]] = {}
    for table, placement in zip(tables, placements(plan, tables), strict=True):
        if placement.sharding_type == "table_wise":
            size = table.rows, table.width, table.config.dtype, table.config.host_cache
            groups.setdefault((table.collection, len(table.readers), *size), []).append(placement)
    for group in groups.values():
        places = sorted(((p.ranks, p.sharding_spec) for p in group), key=lambda place: place[0])
        for placement, place in zip(group, places, strict=True):
            placement.ranks, placement.sharding_spec = place


def placements(plan: ShardingPlan, tables: list[TableSpec]) -> list[Any]:
    """Return TorchRec's `ParameterSharding` for each table."""
    by_name = {name: entry for module in plan.plan.values() for name, entry in module.items()}
    return [by_name[table.name] for table in tables]


def describe_shards(table: TableSpec, placement: Any) -> list[dict[str, Any]]:
    """Return each shard's rank, and its rows and columns as [start, stop], without padding."""
    return [
        {
            "rank": shard.rank,
            "rows": [shard.first_row, shard.first_row + shard.rows],
            "columns": [shard.first_column, min(shard.first_column + shard.columns, table.width)],
        }
        for shard in _shards(table, placement)
    ]


def bytes_by_rank(
    config: Config, tables: list[TableSpec], plan: ShardingPlan, world_size: int
) -> list[int]:
    """Return the memory that the tables take on each rank's device."""
    totals = [id_map_bytes(tables)] * world_size
    for table, placement in zip(tables, placements(plan, tables), strict=True):
        for shard in _shards(table, placement):
            totals[shard.rank] += table_bytes(
                config,
                table,
                shard.rows,
                shard.columns,
                is_replica=placement.sharding_type == "data_parallel",
                is_cached="uvm" in placement.compute_kernel,
            )
    return totals


class _Shard(NamedTuple):
    rank: int
    first_row: int
    first_column: int
    rows: int
    columns: int


def _shards(table: TableSpec, placement: Any) -> list[_Shard]:
    if placement.sharding_spec is None:  # Data-parallel: every rank has all of it.
        return [_Shard(rank, 0, 0, table.rows, table.padded_width) for rank in placement.ranks]
    return [
        _Shard(rank, *shard.shard_offsets, *shard.shard_sizes)
        for rank, shard in zip(placement.ranks, placement.sharding_spec.shards, strict=True)
    ]


def _constraints(
    config: Config, table: TableSpec, topology: Topology, is_small: bool
) -> ParameterConstraints:
    cached_fraction = table.config.host_cache if topology.compute_device == "cuda" else None
    return ParameterConstraints(
        sharding_types=_sharding_types(config, table, topology, is_small),
        compute_kernels=["fused_uvm_caching"] if cached_fraction else ["fused", "dense"],
        cache_params=CacheParams(load_factor=cached_fraction) if cached_fraction else None,
        min_partition=_column_shard_width(table.padded_width, topology.world_size),
    )


def _sharding_types(
    config: Config, table: TableSpec, topology: Topology, is_small: bool
) -> list[str]:
    """Return those that the planner may choose from."""
    if table.feature in config.sharding:
        return [config.sharding[table.feature]]
    if topology.compute_device != "cuda":
        return ["table_wise"] if is_small else ["table_wise", "row_wise"]
    types = ["table_wise", "row_wise"]
    if not table.config.host_cache and table.config.dtype != "fp16":
        types.append("data_parallel")
    if topology.world_size > topology.local_world_size and not table.has_sequences:
        types.append("table_row_wise")
    # Row-wise Adagrad would keep one sum for each shard of a row, and so learn differently.
    if config.train.sparse_optimizer.type != "rowwise_adagrad":
        types.append("column_wise")
    return types


def _column_shard_width(columns: int, world_size: int) -> int:
    """Return the widest multiple of 4 that cuts the columns into equal shards for all ranks."""
    widths = range(4, columns // world_size + 1, 4)
    return max((width for width in widths if columns % width == 0), default=4)
