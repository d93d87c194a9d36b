"""`recpatch check`: what the data holds and how the tables would be placed, without training."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torchrec.distributed.planner import Topology

from recpatch.config.schema.root import Config
from recpatch.data.features.encoder import Encoder
from recpatch.data.features.pretrained import read_pretrained
from recpatch.data.io.source import DataSource
from recpatch.data.prepare.parse_files import Heartbeat, PartsWriter
from recpatch.data.prepare.parsed_data import ParsedData
from recpatch.data.prepare.summary import describe_data
from recpatch.distributed.rank_group import RankGroup
from recpatch.models.table_specs import describe_tables
from recpatch.patches.internal import apply_unless_reverted
from recpatch.sharding.library_logs import quiet_libraries
from recpatch.sharding.memory_estimate import GIB, dense_bytes, machine_memory, table_bytes
from recpatch.sharding.network import Network
from recpatch.sharding.planner import bytes_by_rank, make_plan, make_sharders, placements
from recpatch.tasks.objective import Objective
from recpatch.utils.formatting import format_table

_GPUS_PER_MACHINE = 8
_GPU_MEMORY_GIB = 80
# Nothing is known of the hosts, so the report says what they would need.
_ANY_HOST_MEMORY = 2**50


def dry_run(
    config: Config, ranks: int, device: str, memory_gib: float | None, heartbeat: Heartbeat
) -> Iterator[str]:
    """The paragraphs of the report, as they become known."""
    source = DataSource(DataSource(config).completed_config())
    config = source.config
    yield "\n".join(f"{file.name}: {file.describe()}" for file in source.first_files())
    if config.data.cache:
        config.cache_dir.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=config.data.cache) as folder:
        raw = ParsedData(config, PartsWriter(source, Path(folder), heartbeat).write(), heartbeat)
        encoder = Encoder.fit(config, raw.rows("train"))
        yield "\n".join([*raw.report.lines(), describe_data(raw, encoder)])
    for name in config.pretrained_files:
        yield f"{name}: {len(read_pretrained(config, name, encoder)):,} rows are pretrained"
    with quiet_libraries(rank=0):
        yield from _describe_plan(config, encoder, _topology(ranks, device, memory_gib))


def _topology(ranks: int, device: str, memory_gib: float | None) -> Topology:
    if device == "cpu":
        memory = int(memory_gib * GIB) if memory_gib else machine_memory() // ranks
        return Topology(ranks, "cpu", ddr_cap=memory)
    local = max(n for n in range(1, _GPUS_PER_MACHINE + 1) if ranks % n == 0)
    return Topology(
        ranks,
        "cuda",
        hbm_cap=int((memory_gib or _GPU_MEMORY_GIB) * GIB),
        local_world_size=local,
        ddr_cap=_ANY_HOST_MEMORY,
    )


def _describe_plan(config: Config, encoder: Encoder, topology: Topology) -> Iterator[str]:
    apply_unless_reverted()
    encoder.fitted["item_counts"] = np.ones(1)
    with torch.device("meta"):
        objective = Objective(config, encoder, RankGroup(alone=True))
    tables, ranks = describe_tables(config, encoder, objective.spec), topology.world_size
    dense, sharders = (
        dense_bytes(config, objective, topology),
        make_sharders(config, torch.device(topology.compute_device)),
    )
    plan = make_plan(config, tables, Network(config, tables, objective), sharders, topology)
    held, rows = bytes_by_rank(config, tables, plan, ranks), []
    for table, placed in zip(tables, placements(plan, tables), strict=True):
        owners = sorted(set(placed.ranks))
        where = "all" if len(owners) == ranks else ", ".join(map(str, owners))
        where += ", in host memory" * ("uvm" in placed.compute_kernel)
        rows.append([table.feature, table.rows, table.width, placed.sharding_type, where])
    if rows:
        yield format_table(["table", "rows", "width", "sharding", "ranks"], rows)
    megabytes = (
        [rank, *(round(n / 2**20, 1) for n in (own, dense, own + dense))]
        for rank, own in enumerate(held)
    )
    yield format_table(["rank", "tables (MB)", "dense (MB)", "total (MB)"], megabytes)
    cached = [t for t in tables if t.config.host_cache and topology.compute_device == "cuda"]
    if on_hosts := sum(table_bytes(config, t, t.rows, t.padded_width) for t in cached):
        yield f"The machines also need {on_hosts / GIB:,.1f} GiB of host memory in all."
    yield "That is with gradients and optimizer state, and without activations."
