"""Estimate the memory of weights, gradients and optimizer state."""

from torch import nn
from torchrec.distributed.planner import Topology

from recpatch.config.root import Config
from recpatch.models.table_specs import TableSpec
from recpatch.parallel.base import ParallelModule
from recpatch.sharding.size_check import (
    FLOAT_BYTES,
    GIB,
    DataSizes,
    Memory,
    bytes_per_parameter,
    check_sizes_fit,
    too_large_error,
)
from recpatch.tasks.objective import Objective
from recpatch.utils.machine_limits import usable_memory

# The id, its score, and four slots of the hash index.
_ZCH_BYTES_PER_ROW = 32


def machine_memory() -> int:
    return usable_memory()


def rank_memory(topology: Topology) -> int:
    """Return the bytes of one rank's GPU, or else its part of the host's memory."""
    storage = topology.devices[0].storage
    return storage.hbm or storage.ddr


def table_bytes(
    config: Config,
    table: TableSpec,
    rows: int,
    columns: int,
    *,
    is_replica: bool = False,
    is_cached: bool = False,
) -> int:
    """Return what a shard of a table takes on its device, with its optimizer's state.

    `is_replica` is for a data-parallel table, and `is_cached` for one that may be in host memory.
    """
    optimizer = config.train.sparse_optimizer.type
    state_values = {"sgd": 0, "rowwise_adagrad": 1, "adagrad": columns, "adam": 2 * columns}
    state_bytes = FLOAT_BYTES * state_values[optimizer]
    weight_bytes = columns * (2 if table.config.dtype == "fp16" else FLOAT_BYTES)
    if is_replica:
        weight_bytes *= 2  # It has a dense gradient.
    if is_cached and table.config.host_cache:
        # Of all optimizer state, only row-wise Adagrad's stays on the GPU.
        state_on_gpu = state_bytes if optimizer == "rowwise_adagrad" else 0
        return int(rows * (weight_bytes * table.config.host_cache + state_on_gpu))
    return rows * (weight_bytes + state_bytes)


def id_map_bytes(tables: list[TableSpec]) -> int:
    """Return what the ZCH tables' id maps take on each rank, which holds them whole."""
    return _ZCH_BYTES_PER_ROW * sum(table.rows for table in tables if table.is_zch)


def dense_bytes(config: Config, unsplit: nn.Module, world_size: int) -> int:
    """Return what the dense model takes on one rank, with gradients and the optimizer's state."""
    split = 0
    if config.model.splits_parallel_layers:
        split = sum(_parameter_count(m) for m in unsplit.modules() if isinstance(m, ParallelModule))
    local_parameters = _parameter_count(unsplit) - split + split // world_size
    return bytes_per_parameter(config) * local_parameters


def check_before_building(config: Config, topology: Topology, data: DataSizes) -> None:
    """Even on the meta device, a model that is far too large fills the memory or takes hours."""
    memory = Memory(rank_memory(topology), machine_memory(), topology.world_size)
    check_sizes_fit(config, memory, data)


def check_dense_model_fits(
    config: Config, unsplit: Objective, topology: Topology, trains: bool = True
) -> None:
    """If it `trains`, a step must fit too."""
    if trains:
        check_before_building(config, topology, DataSizes.of(unsplit.encoder))
    needed, available = dense_bytes(config, unsplit, topology.world_size), rank_memory(topology)
    if needed > available:
        problem = (
            f"its {_parameter_count(unsplit):,} parameters need {needed / GIB:,.1f} GiB on each "
            f"rank, which has {available / GIB:.1f}"
        )
        raise too_large_error(config, topology.world_size, DataSizes(), needed, problem)


def _parameter_count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
