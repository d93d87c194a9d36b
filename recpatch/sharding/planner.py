"""Have TorchRec's planner place the tables, within what the config asks for."""

from contextlib import suppress
from typing import Any

import torch
from torch import nn
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fbgemm_qcomm_codec import (
    CommType,
    QCommsConfig,
    get_qcomm_codecs_registry,
)
from torchrec.distributed.mc_embedding import ManagedCollisionEmbeddingCollectionSharder
from torchrec.distributed.mc_embeddingbag import ManagedCollisionEmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.proposers import GreedyProposer, UniformProposer
from torchrec.distributed.planner.stats import NoopEmbeddingStats
from torchrec.distributed.planner.types import PlannerError
from torchrec.distributed.types import CacheParams, ShardingPlan

from recpatch.config.schema.root import Config
from recpatch.distributed.world import World
from recpatch.errors import UserError
from recpatch.models.table_specs import TableSpec
from recpatch.sharding.memory_estimate import GIB, machine_memory, rank_memory, table_bytes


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
    return [
        bags,
        sequences,
        ManagedCollisionEmbeddingBagCollectionSharder(bags),
        ManagedCollisionEmbeddingCollectionSharder(sequences),
    ]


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
    model: nn.Module,
    sharders: list[Any],
    topology: Topology,
) -> ShardingPlan:
    if not tables:
        return ShardingPlan({})
    on_gpus = topology.compute_device == "cuda"
    sizes = [table_bytes(config, t, t.rows, t.padded_width, is_cached=on_gpus) for t in tables]
    # On CPUs, a table below this is not split by row, which has every rank send all its sums.
    whole_limit = (rank_memory(topology) - sum(sizes) / topology.world_size) / 16
    constraints = {
        table.name: _constraints(config, table, topology, is_small=size < whole_limit)
        for table, size in zip(tables, sizes, strict=True)
    }
    planner = EmbeddingShardingPlanner(
        topology,
        batch_size=-(-config.train.batch_size // topology.world_size),
        constraints=constraints,
        # The default also tries up to 10,000 combinations, which takes longer than small runs do.
        proposer=[GreedyProposer(), GreedyProposer(use_depth=False), UniformProposer()],
        stats=NoopEmbeddingStats(),
    )
    with suppress(PlannerError):
        plan = (
            planner.plan(model, sharders)
            if sum(sizes) <= rank_memory(topology) * topology.world_size
            else None
        )
        if plan is not None and max(
            bytes_by_rank(config, tables, plan, topology.world_size)
        ) <= rank_memory(topology):
            _line_up(tables, plan)
            return plan
    largest = sorted(zip(sizes, tables, strict=True), key=lambda pair: -pair[0])[:5]
    listed = "; ".join(
        f"{t.feature}: {t.rows:,} rows of {t.width}, {n / GIB:,.2f} GiB" for n, t in largest
    )
    raise UserError(
        f"the tables do not fit on {topology.world_size} ranks with "
        f"{rank_memory(topology) / GIB:.2f} GiB each. With their optimizer state they take "
        f"{sum(sizes) / GIB:,.2f} GiB ({listed})"
    )


def _line_up(tables: list[TableSpec], plan: ShardingPlan) -> None:
    """Tables that are alike trade ranks, so that their vectors arrive in the features' order."""
    alike: dict[Any, list[Any]] = {}
    for table, placed in zip(tables, placements(plan, tables), strict=True):
        if placed.sharding_type == "table_wise":
            size = table.rows, table.width, table.config.dtype, table.config.host_cache
            alike.setdefault((table.collection, len(table.readers), *size), []).append(placed)
    for entries in alike.values():
        homes = sorted(((e.ranks, e.sharding_spec) for e in entries), key=lambda home: home[0])
        for entry, home in zip(entries, homes, strict=True):
            entry.ranks, entry.sharding_spec = home


def placements(plan: ShardingPlan, tables: list[TableSpec]) -> list[Any]:
    placed = {name: entry for module in plan.plan.values() for name, entry in module.items()}
    return [placed[table.name] for table in tables]


def describe_shards(table: TableSpec, placed: Any) -> list[dict[str, Any]]:
    """Each one's rank, and its first and last row and column, the last not included."""
    shards = placed.sharding_spec.shards if placed.sharding_spec else []
    boxes = [(*s.shard_offsets, *s.shard_sizes) for s in shards]
    boxes = boxes or [(0, 0, table.rows, table.width)] * len(placed.ranks)
    return [
        {
            "rank": rank,
            "rows": [row, row + rows],
            "columns": [column, min(column + columns, table.width)],
        }
        for rank, (row, column, rows, columns) in zip(placed.ranks, boxes, strict=True)
    ]


def bytes_by_rank(
    config: Config, tables: list[TableSpec], plan: ShardingPlan, ranks: int
) -> list[int]:
    held = [0] * ranks
    for table, placed in zip(tables, placements(plan, tables), strict=True):
        shards = placed.sharding_spec.shards if placed.sharding_spec else []
        shapes = [shard.shard_sizes for shard in shards] or [
            (table.rows, table.padded_width)
        ] * ranks
        for rank, (rows, columns) in zip(placed.ranks, shapes, strict=True):
            is_cached = "uvm" in placed.compute_kernel
            held[rank] += table_bytes(config, table, rows, columns, not shards, is_cached)
    return held


def _constraints(
    config: Config, table: TableSpec, topology: Topology, is_small: bool
) -> ParameterConstraints:
    ranks, kinds = topology.world_size, ["table_wise", "row_wise"]
    cached_share = table.config.host_cache if topology.compute_device == "cuda" else None
    if topology.compute_device == "cuda":
        kinds += ["data_parallel"] * (not cached_share and table.config.dtype != "fp16")
        kinds += ["table_row_wise"] * (
            ranks > topology.local_world_size and not table.has_sequences
        )
        # Row-wise Adagrad would keep one sum for each shard of a row, and so learn differently.
        if config.train.sparse_optimizer.type != "rowwise_adagrad":
            kinds.append("column_wise")
    elif is_small:
        kinds = ["table_wise"]
    if table.config.zch:
        # Rows are dealt out in equal blocks, and each shard keeps one for ids without a row.
        if table.rows - -(-table.rows // ranks) * (ranks - 1) < 2:
            problem = f"{table.rows} rows are too few for {ranks} ranks; give it {ranks**2 + ranks}"
            raise config.error(("features", table.feature, "zch"), problem)
        kinds = ["row_wise"]
    elif table.feature in config.sharding:
        kinds = [config.sharding[table.feature]]
    return ParameterConstraints(
        sharding_types=kinds,
        compute_kernels=["fused_uvm_caching"] if cached_share else ["fused", "dense"],
        cache_params=CacheParams(load_factor=cached_share) if cached_share else None,
        min_partition=_shard_width(table.padded_width, ranks),
    )


def _shard_width(columns: int, ranks: int) -> int:
    """The widest equal column shards, in multiples of 4, that reach as many ranks as they can."""
    return max((w for w in range(4, columns // ranks + 1, 4) if columns % w == 0), default=4)
