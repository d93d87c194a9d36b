from typing import Any

import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    SplitTableBatchedEmbeddingBagsCodegen,
)

from recpatch.patches._record import Hook, Original, Patch
from recpatch.patches._tables import local_shards
from recpatch.patches._targets import ZCH_BASE

_KERNEL = (
    "fbgemm_gpu.split_table_batched_embeddings_ops_training:SplitTableBatchedEmbeddingBagsCodegen"
)


def evict(original: Original, self: Any, evictions_per_table: dict[str, Any]) -> None:
    original(self, evictions_per_table)
    recycled = {name: rows for name, rows in evictions_per_table.items() if rows is not None}
    if not recycled:
        return
    states: dict[Any, list[list[torch.Tensor]]] = {}
    for name, (shard,) in local_shards(self._embedding_module).items():
        kernel = shard.kernel.emb_module
        if name in recycled and isinstance(kernel, SplitTableBatchedEmbeddingBagsCodegen):
            if kernel not in states:
                states[kernel] = kernel.split_optimizer_states()
            # Plain SGD keeps no state, and lists no tables.
            for state in states[kernel][shard.index] if states[kernel] else ():
                state.data[recycled[name]] = 0


def reset_momentum(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
    if not self.use_cpu:
        original(self, *args, **kwargs)


PATCH = Patch(
    fault=(
        "An id that takes over an evicted id's row inherits its optimizer state, unless the "
        "optimizer is row-wise Adagrad. That one is reset by a kernel that a CPU does not have."
    ),
    fix="Every optimizer state of a recycled row is set to zero, on any device.",
    example="the first Adagrad step of a recycled row",
    stock="0.005",
    right="0.1",
    hooks=(
        Hook(f"{ZCH_BASE}._evict", evict),
        Hook(f"{_KERNEL}.reset_embedding_weight_momentum", reset_momentum),
    ),
)
