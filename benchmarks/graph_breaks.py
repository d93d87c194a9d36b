"""Count the graph breaks of a small sharded model under `torch.compile`, stock against patched.

python benchmarks/graph_breaks.py [--reasons]
"""

import argparse
import logging
import multiprocessing
import tempfile
import warnings
from collections import Counter

import torch
import torch.distributed as dist
from torch._dynamo.utils import counters
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan

from recpatch import patches

RANKS = 2
# By name: the pooling of both tables, and whether ids have weights. There are no sequences, since
# compiling those fails on stock TorchRec.
MODELS = {
    "sums": (PoolingType.SUM, False),
    "means": (PoolingType.MEAN, False),
    "weighted means": (PoolingType.MEAN, True),
}


class Model(torch.nn.Module):
    def __init__(self, pooling, is_weighted):
        super().__init__()
        configs = [
            EmbeddingBagConfig(16, 8, f"t{key}", feature_names=[key], pooling=pooling)
            for key in "ab"
        ]
        self.tables = EmbeddingBagCollection(configs, is_weighted, torch.device("meta"))
        self.head = torch.nn.Linear(16, 1)

    def forward(self, features):
        return self.head(self.tables(features).values()).sum()


def sharded(pooling, is_weighted):
    """Return the model with one table-wise and one row-wise table."""
    model = Model(pooling, is_weighted)
    sharder = EmbeddingBagCollectionSharder()
    placements = {"ta": sharding_plan.table_wise(rank=0), "tb": sharding_plan.row_wise()}
    plan = sharding_plan.construct_module_sharding_plan(
        model.tables, placements, sharder, device_type="cpu"
    )
    for placement in plan.values():
        placement.compute_kernel = "fused"
    return DistributedModelParallel(
        model, device=torch.device("cpu"), plan=ShardingPlan({"tables": plan}), sharders=[sharder]
    )


def batch(is_weighted):
    weights = torch.tensor([2.0, 3.0, 4.0, 1.0, 5.0, 2.0]) if is_weighted else None
    ids = torch.tensor([1, 4, 7, 2, 10, 15])
    return KeyedJaggedTensor(["a", "b"], ids, weights, torch.tensor([2, 1, 1, 2]))


def count_on_rank(rank, store, name, is_patched, results):
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    if is_patched:
        patches.apply()
    pooling, is_weighted = MODELS[name]
    model = sharded(pooling, is_weighted)
    with torch.no_grad():
        expected = model(batch(is_weighted))  # The first call builds parts of the model.
    loss = torch.compile(model, backend="eager")(batch(is_weighted))
    loss.backward()
    torch.testing.assert_close(loss, expected)
    if rank == 0:
        reasons = Counter()
        for reason, count in counters["graph_break"].items():
            reasons[" ".join(reason.split())[:160]] += count
        results.put(reasons)
    dist.destroy_process_group()


def count(name, is_patched):
    """Return how often each reason broke the graph on the first rank, in fresh processes."""
    results = multiprocessing.get_context("fork").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        arguments = (f"{folder}/store", name, is_patched, results)
        torch.multiprocessing.start_processes(count_on_rank, arguments, RANKS, start_method="fork")
    return results.get()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reasons", action="store_true", help="list what the patches add")
    arguments = parser.parse_args()
    print(f"{'model':<16}{'stock':>6}{'patched':>9}")
    for name in MODELS:
        stock = count(name, is_patched=False)
        patched = count(name, is_patched=True)
        print(f"{name:<16}{stock.total():>6}{patched.total():>9}", flush=True)
        if arguments.reasons:
            for reason, added in (patched - stock).items():
                print(f"  +{added} {reason}", flush=True)


if __name__ == "__main__":
    main()
