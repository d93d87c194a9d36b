"""Put off the updates of fused tables under `recpatch.no_sync`, and then make them as one."""

from functools import partial
from typing import Any

import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_training import PoolingMode
from torchrec import KeyedJaggedTensor

from recpatch.patches._accumulation import accumulation_of, is_accumulating
from recpatch.patches._deferred_lookups import (
    DeferredLookups,
    deferred_lookups,
    forget_deferred_rows,
)
from recpatch.patches._features import sample_weights
from recpatch.patches._live_pipelines import TRACK_PIPELINES
from recpatch.patches._record import KERNELS, ZCH_BASE, Hook, Original, Patch
from recpatch.patches._row_backups import UNDOABLE_KERNELS, undo_update
from recpatch.patches._tables import local_shards


def look_up(
    original: Original, self: Any, features: KeyedJaggedTensor, *args: Any, **kwargs: Any
) -> torch.Tensor:
    if torch.compiler.is_compiling() and accumulation_of(self) is None:
        # A hook would break the graph of every compiled model, also of those that never accumulate.
        self._recpatch_is_compiled = True
        return original(self, features, *args, **kwargs)
    deferred = deferred_lookups(self.emb_module)
    if not torch.is_grad_enabled() or (deferred is not None and deferred.is_replaying):
        return original(self, features, *args, **kwargs)

    weights = sample_weights(features)
    has_learned_weights = weights is not None and weights.requires_grad
    # Otherwise the kernel's backward pass has to run: for the weights' gradient, or since `no_sync`
    # may still be entered before it. Its update is then undone.
    skips_backward = is_accumulating(self) and not has_learned_weights
    with torch.set_grad_enabled(not skips_backward):
        output = original(self, features, *args, **kwargs)
    if skips_backward:
        output = _WithoutBackward.apply(output.detach().requires_grad_())
    if output.requires_grad:
        is_mean = self.emb_module.pooling_mode == PoolingMode.MEAN
        shares_output = any(value is not None for value in (*args, *kwargs.values()))
        output.register_hook(
            partial(_on_backward, self, features, is_mean, skips_backward, shares_output)
        )
    return output


class _WithoutBackward(torch.autograd.Function):
    """Makes a tensor take a gradient, and drops that."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> None:
        return None


def _on_backward(
    kernel: Any,
    features: KeyedJaggedTensor,
    is_mean: bool,
    skips_backward: bool,
    shares_output: bool,
    gradient: torch.Tensor,
) -> None:
    accumulation = accumulation_of(kernel)
    if accumulation is None or not (skips_backward or accumulation.is_active):
        return
    tables = kernel._config.embedding_tables
    if shares_output:
        raise NotImplementedError(
            f"no_sync cannot accumulate variable batches for table {tables[0].name!r}, since it "
            "shares its output with another kernel; give the tables one pooling and one optimizer"
        )
    if not skips_backward:
        if any(table.compute_kernel.value not in UNDOABLE_KERNELS for table in tables):
            raise NotImplementedError(
                f"table {tables[0].name!r} caches its rows, so no_sync needs the forward pass "
                "inside its block, and per-id weights that take no gradient"
            )
        undo_update(kernel, range(len(tables)), features)
    deferred = deferred_lookups(kernel.emb_module)
    if deferred is None:
        deferred = kernel.emb_module._recpatch_deferred = DeferredLookups(kernel)
    deferred.add(features, gradient, is_mean)
    accumulation.defer(deferred)


def zero_grad(original: Original, self: Any, set_to_none: bool = False) -> None:
    """Discard what has accumulated, as a dense optimizer does."""
    original(self, set_to_none)
    if deferred := deferred_lookups(self._emb_module):
        deferred.clear()


def evict(original: Original, self: Any, evictions_per_table: dict[str, Any]) -> None:
    original(self, evictions_per_table)
    if not any(map(is_accumulating, self._embedding_module._lookups)):
        return
    for name, (shard,) in local_shards(self._embedding_module).items():
        rows = evictions_per_table.get(name)
        if rows is not None:
            forget_deferred_rows(shard, rows)


PATCH = Patch(
    fault=(
        "A fused table is updated in every backward pass, so gradients cannot accumulate over "
        "micro-batches. Adagrad then takes several steps, and later micro-batches read rows that "
        "have moved."
    ),
    fix=(
        "Under `recpatch.no_sync`, a kernel keeps its ids and its output's gradient. The first "
        "backward pass outside the block runs it once on all of them."
    ),
    example="the Adagrad step at 0.1 of a row that two micro-batches read",
    stock="0.171",
    right="0.1",
    hooks=(
        Hook(f"{KERNELS}:BatchedFusedEmbeddingBag.forward", look_up, layer=-1),
        Hook(f"{KERNELS}:BatchedFusedEmbedding.forward", look_up, layer=-1),
        Hook(f"{KERNELS}:EmbeddingFusedOptimizer.zero_grad", zero_grad),
        Hook(f"{ZCH_BASE}._evict", evict),
        *TRACK_PIPELINES,
    ),
)
