"""FBGEMM's two kernels alone, on the workload's ids: a lookup, and the update in its backward."""

import sys
import time

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    SplitTableBatchedEmbeddingBagsCodegen,
)

from benchmarks.speed.by_hand import read_batches
from benchmarks.speed.workload import BATCH, DIM, IDS, STEPS, TABLE_ROWS, WARM_UP, report
from recpatch.cpu_tuning.allocator import LargeTables, keep_freed_memory

WIDTH = DIM + 4


def measure(batches: list[torch.Tensor], optimizer: EmbOptimType) -> tuple[float, float]:
    """Return the milliseconds of a lookup and of an update."""
    table = TABLE_ROWS, WIDTH, EmbeddingLocation.HOST, ComputeDevice.CPU
    with LargeTables():
        kernel = SplitTableBatchedEmbeddingBagsCodegen([table] * len(IDS), optimizer=optimizer)
    offsets, gradient = torch.arange(BATCH * len(IDS) + 1), torch.randn(BATCH, WIDTH * len(IDS))
    seconds = []
    for ids in batches:
        started = time.perf_counter()
        found = kernel(ids, offsets)
        looked_up = time.perf_counter()
        found.backward(gradient)
        seconds.append((looked_up - started, time.perf_counter() - looked_up))
    lookup, update = (1000 * torch.tensor(seconds[WARM_UP:]).mean(dim=0)).tolist()
    return lookup, update


if __name__ == "__main__":
    keep_freed_memory()
    batches = [ids for ids, *_ in read_batches(sys.argv[1], hashed=True)[: STEPS // 2]]
    lookup_ms, update_ms = measure(batches, EmbOptimType.EXACT_ROWWISE_ADAGRAD)
    _, sgd_update_ms = measure(batches, EmbOptimType.EXACT_SGD)
    report(lookup_ms=lookup_ms, update_ms=update_ms, sgd_update_ms=sgd_update_ms)
