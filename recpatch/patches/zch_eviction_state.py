"""Zero the optimizer state of a ZCH row when it goes to a new id."""

from typing import Any

import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    SplitTableBatchedEmbeddingBagsCodegen,
)

from recpatch.patches._record import ZCH_BASE, Hook, Original, Patch
from recpatch.patches._tables import local_shards

_KERNEL = (
    "fbgemm_gpu.split_table_batched_embeddings_ops_training:SplitTableBatchedEmbeddingBagsCodegen"
)


def construct(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
    """Name each table to FBGEMM's reset by its first feature, since that indexes by feature."""
    original(self, *args, **kwargs)
    for name, shards in local_shards(self._embedding_module).items():
        shard = shards[-1]
        kernel, index = self._table_to_tbe_and_index[name]
        first_feature = shard.kernel._feature_table_map.index(shard.index)
        self._table_to_tbe_and_index[name] = kernel, torch.full_like(index, first_feature)


def evict(original: Original, self: Any, evictions_per_table: dict[str, Any]) -> None:
    original(self, evictions_per_table)
    recycled_rows = {name: rows for name, rows in evictions_per_table.items() if rows is not None}
    if not recycled_rows:
        return
    states_by_kernel: dict[Any, list[list[torch.Tensor]]] = {}
    for name, (shard,) in local_shards(self._embedding_module).items():
        kernel = shard.kernel.emb_module
        is_fused = isinstance(kernel, SplitTableBatchedEmbeddingBagsCodegen)
        if name not in recycled_rows or not is_fused:
            continue
        if kernel not in states_by_kernel:
            states_by_kernel[kernel] = kernel.split_optimizer_states()
        states = states_by_kernel[kernel]
        if states:  # Plain SGD keeps no state, and lists no tables.
            for state in states[shard.index]:
                state.data[recycled_rows[name]] = 0


def reset_momentum(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
    """Skip FBGEMM's own reset on a CPU, which lacks the kernel for it. `evict` does its job."""
    if not self.use_cpu:
        original(self, *args, **kwargs)


PATCH = Patch(
    fault=(
        "An id that takes over an evicted id's row inherits its optimizer state, unless the "
        "optimizer is row-wise Adagrad. That optimizer's state is reset by a kernel that exists "
        "only for GPUs. There it zeroes a row of the wrong table, if an earlier table in the same "
        "kernel has several features."
    ),
    fix="Every optimizer state of a recycled row is set to zero on any device, and nothing else.",
    example="the first Adagrad step of a recycled row",
    stock="0.005",
    right="0.1",
    hooks=(
        Hook(f"{ZCH_BASE}.__init__", construct),
        Hook(f"{ZCH_BASE}._evict", evict),
        Hook(f"{_KERNEL}.reset_embedding_weight_momentum", reset_momentum),
    ),
)
