"""Plans for GPUs that are not here, against sizes that are worked out by hand."""

import itertools
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as kernels
from fbgemm_gpu.split_embedding_configs import SparseType
from torchrec.distributed.planner import Topology

import recpatch
from recpatch.config.layout import Layout
from recpatch.config_io.loader import load_config
from recpatch.features.encoder import TRAINING_SIZES, Encoder
from recpatch.models.build import describe_tables
from recpatch.patches.internal.tables import local_shards
from recpatch.tasks.dense_model import DenseModel
from recpatch.training import memory as memory_estimate
from recpatch.training import plan as planner
from recpatch.training.check import assumed_topology
from recpatch.training.memory import table_bytes
from recpatch.training.network import Network
from recpatch.training.session import quiet_libraries
from tests.support.ranks import on_ranks
from tests.support.runs import Run, mistake, train

GIB = 2**30
# The rows of MLPerf's DLRM-DCNv2, whose tables are 128 wide.
CRITEO = [
    *(40000000, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, 40000000, 3067956, 405282, 10),
    *(2209, 11938, 155, 4, 976, 14, 40000000, 40000000, 40000000, 590152, 12973, 108, 36),
]
STATE_VALUES = {"sgd": 0, "rowwise_adagrad": 1, "adagrad": 128, "adam": 256}


def encoder_of(rows, *overrides, optimizer="adagrad", batch=8):
    config = {
        "output_dir": "unused",
        "data": {"train": __file__},  # It must exist, and is never read.
        "features": {f"f{n}": {"type": "id", "hash": count} for n, count in enumerate(rows)},
        "tasks": {"clicked": {"type": "binary"}},
        "model": {"type": "dcnv2", "embedding_dim": 128, "hidden": [8], "cross_layers": 1},
        "train": {"batch_size": batch, "sparse_optimizer": {"type": optimizer}},
    }
    fitted = {TRAINING_SIZES: (10**9, 0), "mean/labels": np.full(1, 0.5), "std/labels": np.ones(1)}
    return Encoder(Layout(load_config(config, list(overrides))), fitted)


def plan(encoder, topology):
    """Return each table's sharding type and shards."""
    tables, dense_model = describe_tables(encoder), DenseModel.on_meta_device(encoder)
    network = Network(encoder.layout, tables, dense_model)
    sharders = planner.make_sharders(encoder.layout, torch.device(topology.compute_device))
    with quiet_libraries(rank=0):
        made = planner.make_plan(dense_model, tables, network, sharders, topology)
    pairs = zip(tables, planner.placements(made, tables))
    return [(place.sharding_type, planner.describe_shards(table, place)) for table, place in pairs]


def gpus(count, gib):
    return assumed_topology(count, "cuda", gib)


def fullest_gib(placed, optimizer="adagrad"):
    totals = {}
    for kind, shards in placed:
        for shard in shards:
            rows, columns = (stop - start for start, stop in (shard["rows"], shard["columns"]))
            state = 1 if optimizer == "rowwise_adagrad" else STATE_VALUES[optimizer] / 128 * columns
            values = rows * (columns * (2 if kind == "data_parallel" else 1) + state)
            totals[shard["rank"]] = totals.get(shard["rank"], 0) + 4 * values / GIB
    return max(totals.values())


def rows_of(gib, optimizer="adagrad"):
    return int(gib * GIB / (4 * (128 + STATE_VALUES[optimizer])))


def test_mlperfs_criteo_tables_fit_on_eight_cards_of_40_gib():
    assert fullest_gib(plan(encoder_of(CRITEO, batch=65536), gpus(8, 40))) <= 40 - 2 - 4


def test_a_card_keeps_room_for_the_context_and_activations():
    plan(encoder_of([rows_of(70.9)]), gpus(1, 80))
    for gib in (71.1, 79):
        with pytest.raises(recpatch.UserError, match=r"do not fit.* 8\.00 GiB for activations"):
            plan(encoder_of([rows_of(gib)]), gpus(1, 80))


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_one_rank_gets_whole_tables(device):
    encoder = encoder_of([200_000, rows_of(30), 10], batch=4096)
    placed = plan(encoder, assumed_topology(1, device, 80))
    assert [kind for kind, _ in placed] == ["table_wise"] * 3


def test_a_large_step_gets_more_room():
    with pytest.raises(recpatch.UserError, match=r"train\.batch_size: too large"):
        plan(encoder_of([rows_of(70)], "model.hidden=[50000]", batch=65536), gpus(1, 80))


@pytest.mark.parametrize("seed", range(16))
def test_tables_fit_if_and_only_if_their_sum_does(seed):
    rng = random.Random(seed)
    count, gib = rng.choice([1, 2, 3, 8, 16]), rng.choice([16, 40, 80])
    optimizer = rng.choice(list(STATE_VALUES))
    free = 0.9 * gib - (2 if count > 1 else 1)
    shares = [rng.random() ** 4 + 1e-4 for _ in range(rng.randint(1, 6))]

    def filled_to(fill):
        rows = [rows_of(fill * free * count * s / sum(shares), optimizer) for s in shares]
        return plan(encoder_of(rows, optimizer=optimizer), gpus(count, gib))

    assert fullest_gib(filled_to(0.995), optimizer) <= free
    with pytest.raises(recpatch.UserError, match="do not fit"):
        filled_to(1.001)


@pytest.mark.parametrize("seed", range(12))
def test_whole_tables_fit_if_any_assignment_to_ranks_does(seed):
    rng = random.Random(seed)
    count = rng.choice([2, 3])
    sizes = [rng.randint(4, 12) for _ in range(7)]
    least = min(
        max(sum(s for s, r in zip(sizes, ranks) if r == rank) for rank in range(count))
        for ranks in itertools.product(range(count), repeat=len(sizes))
    )
    whole = [f"sharding.f{n}=table_wise" for n in range(len(sizes))]
    encoder = encoder_of([rows_of(size) for size in sizes], *whole)
    assert fullest_gib(plan(encoder, gpus(count, (least + 2.1) / 0.9))) == pytest.approx(least)
    with pytest.raises(recpatch.UserError, match="do not fit"):
        plan(encoder, gpus(count, (least + 1.9) / 0.9))


def test_sharding_is_blamed_only_if_the_tables_fit_without_it():
    encoder = encoder_of(CRITEO, "sharding.f0=table_wise")
    with pytest.raises(recpatch.UserError, match=r"sharding: .*fit if the planner may choose"):
        plan(encoder, gpus(8, 40))
    with pytest.raises(recpatch.UserError, match=r"^the tables do not fit.*dense model$"):
        plan(encoder, gpus(4, 40))


def test_a_container_keeps_room_for_each_process(shop, monkeypatch):
    monkeypatch.setattr(memory_estimate, "usable_memory", lambda: 4 * GIB)
    plan(encoder_of([rows_of(3.4)]), assumed_topology(2, "cpu", None))
    with pytest.raises(recpatch.UserError, match=r"do not fit on 2 ranks with 1\.75 GiB"):
        plan(encoder_of([rows_of(3.6)]), assumed_topology(2, "cpu", None))

    monkeypatch.setattr(memory_estimate, "usable_memory", lambda: GIB // 2)
    overrides = ["features.user.hash=5e6", "train.sparse_optimizer.type=adagrad"]
    assert "do not fit on 1 rank with 0.25 GiB" in mistake(recpatch.train, shop, overrides)


def test_a_cpu_holds_a_step_beside_the_tables():
    cpu = assumed_topology(1, "cpu", 8)
    plan(encoder_of([rows_of(7)], "model.hidden=[5000]", batch=1024), cpu)
    with pytest.raises(recpatch.UserError, match=r"train\.batch_size: too large"):
        plan(encoder_of([rows_of(7)], "model.hidden=[5000]", batch=65536), cpu)


def test_other_tables_keep_off_a_rank_that_a_whole_table_fills():
    encoder = encoder_of([rows_of(gib) for gib in (33, 40, 20)], "sharding.f0=table_wise")
    assert fullest_gib(plan(encoder, gpus(3, 40))) <= 34


@pytest.mark.parametrize(("count", "width"), [(1, 2052), (2, 2052), (1, 4096), (2, 5000)])
def test_no_shard_is_wider_than_a_gpus_kernel_takes(count, width):
    encoder = encoder_of([100], f"model.embedding_dim={width}")
    ((_, shards),) = plan(encoder, gpus(count, 80))
    widths = [stop - start for start, stop in (shard["columns"] for shard in shards)]
    assert max(widths) <= 2048
    assert sum(widths) == width


def test_a_wide_table_that_may_not_be_cut_is_refused():
    override = "sharding.f0=row_wise"
    plan(encoder_of([100], "features.f0.dim=2048", override), gpus(2, 80))
    wide = encoder_of([100], "features.f0.dim=2049", override)
    with pytest.raises(recpatch.UserError, match=r"sharding.f0: .*at most 2,048 columns"):
        plan(wide, gpus(2, 80))
    plan(wide, assumed_topology(2, "cpu", 80))


@pytest.mark.parametrize(("dtype", "share"), [("fp32", 0.05), ("fp16", 0.3)])
def test_a_cache_takes_what_fbgemm_allocates_for_it(dtype, share, monkeypatch):
    options = f"features.f0={{type: id, hash: 99999, dim: 16, host_cache: {share}, dtype: {dtype}}}"
    encoder = encoder_of([1], options)
    (table,) = describe_tables(encoder)
    spec = 1, 16, kernels.EmbeddingLocation.HOST, kernels.ComputeDevice.CPU
    kernel = kernels.SplitTableBatchedEmbeddingBagsCodegen([spec])
    # FBGEMM's own code then builds, in the host's memory, the cache that it would on a GPU.
    kernel.use_cpu, kernel.max_D_cache = False, 16
    card = SimpleNamespace(total_memory=GIB)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 0)
    cached = [kernels.EmbeddingLocation.MANAGED_CACHING]

    state = kernels.construct_cache_state([table.rows], cached, [0])
    del kernel.total_cache_hash_size
    kernel._apply_cache_state(state, kernels.CacheAlgorithm.LRU, share, 0, 0, SparseType(dtype))
    allocated = sum(buffer.nbytes for buffer in kernel.buffers() if buffer.numel() > 100)
    assert table_bytes(encoder.layout, table, table.rows, 16, is_cached=True) == allocated


def test_a_cached_table_must_fit_in_the_hosts_memory():
    encoder = encoder_of([rows_of(100)], "features.f0.host_cache=0.1")
    plan(encoder, Topology(2, "cuda", hbm_cap=40 * GIB, ddr_cap=51 * GIB))
    with pytest.raises(recpatch.UserError, match=r"100\.00 GiB of host memory.* has 49\.00"):
        plan(encoder, Topology(2, "cuda", hbm_cap=40 * GIB, ddr_cap=49 * GIB))


@pytest.mark.new_ranks
def test_cut_columns_and_a_kernel_for_each_cache_keep_the_losses(shop):
    def train_as_planned_for_a_gpu():
        planner._column_shard_width = lambda columns, topology: 4
        seen, look_up = [], Network.forward

        def forward(self, inputs):
            seen.append(local_shards(self.tables["plain"]))
            return look_up(self, inputs)

        Network.forward = forward
        cached = ["features.user.host_cache=0.5", "features.item.host_cache=0.5"]
        recpatch.train(shop, [*cached, "sharding={user: column_wise, item: column_wise}"])
        user, item = seen[-1]["t_user"], seen[-1]["t_item"]
        return len(user), user[0].kernel is item[0].kernel

    assert on_ranks(1, train_as_planned_for_a_gpu) == [(2, False)]
    expected = train(shop, name="whole").losses
    assert Run(shop["output_dir"]).losses == pytest.approx(expected, abs=1e-5)
