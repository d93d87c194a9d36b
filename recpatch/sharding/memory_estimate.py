"""How much memory a model's state takes."""

import os

from torch import nn
from torchrec.distributed.planner import Topology

from recpatch.config.schema.root import Config
from recpatch.models.table_specs import TableSpec
from recpatch.parallel.base import ParallelModule

GIB = 2**30
_FLOAT = 4
_ZCH_BYTES_PER_ROW = 24


def machine_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def rank_memory(topology: Topology) -> int:
    storage = topology.devices[0].storage
    return storage.hbm or storage.ddr


def table_bytes(
    config: Config,
    table: TableSpec,
    rows: int,
    columns: int,
    is_copy: bool = False,
    is_cached: bool = False,
) -> int:
    """With its optimizer's state and a data-parallel copy's gradient, on the rank's device."""
    kind = config.train.sparse_optimizer.type
    state = {"sgd": 0, "rowwise_adagrad": 1, "adagrad": columns, "adam": 2 * columns}[kind]
    weights = columns * (1 + is_copy) * (2 if table.config.dtype == "fp16" else _FLOAT)
    if is_cached and table.config.host_cache:
        # Only a row's one sum stays on the GPU.
        return int(rows * (weights * table.config.host_cache + _FLOAT * (state == 1)))
    return rows * (weights + _FLOAT * state + _ZCH_BYTES_PER_ROW * bool(table.config.zch))


def dense_bytes(config: Config, unsplit: nn.Module, topology: Topology) -> int:
    """For one rank, with gradients and the optimizer's state. Refuses a model that cannot fit."""
    optimizer, total = config.train.dense_optimizer, sum(p.numel() for p in unsplit.parameters())
    copies = (
        2 + {"adam": 2, "adamw": 2, "adagrad": 1, "sgd": bool(optimizer.momentum)}[optimizer.type]
    )
    layers = [module for module in unsplit.modules() if isinstance(module, ParallelModule)]
    split = sum(p.numel() for layer in layers for p in layer.parameters()) * getattr(
        config.model, "expert_parallel", True
    )
    needed = _FLOAT * copies * (total - split + split // topology.world_size)
    if needed > rank_memory(topology):
        problem = f"its {total:,} parameters need {needed / GIB:,.1f} GiB on each rank, which has"
        raise config.error(("model",), f"{problem} {rank_memory(topology) / GIB:.1f}")
    return needed
