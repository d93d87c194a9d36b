"""Keep the ids and the gradients of a fused kernel's lookups, and apply them as one batch."""

from dataclasses import dataclass
from typing import Any

import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_training import PoolingMode
from torch.nn.functional import pad
from torchrec import KeyedJaggedTensor

from recpatch.patches._features import sample_weights
from recpatch.patches._row_backups import restore_rows
from recpatch.patches._step_counts import COUNTED_PASS, add_steps
from recpatch.patches._tables import LocalShard, overridden


@dataclass
class _FeatureLookup:
    """One feature of one micro-batch."""

    ids: torch.Tensor
    lengths: torch.Tensor
    weights: torch.Tensor | None
    # One row for each bag's sum, or for each id of a sequence.
    gradient: torch.Tensor

    def weights_or_ones(self) -> torch.Tensor:
        if self.weights is None:
            return torch.ones(len(self.ids), device=self.ids.device)
        return self.weights


class DeferredLookups:
    """The lookups of one fused kernel whose update has been put off."""

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel
        self._is_pooled = kernel.emb_module.pooling_mode != PoolingMode.NONE
        self._keys: list[str] = []
        # For each micro-batch, an entry for each of the kernel's features.
        self._batches: list[list[_FeatureLookup]] = []
        self.is_replaying = False

    def add(self, features: KeyedJaggedTensor, gradient: torch.Tensor, is_mean: bool) -> None:
        """Everything is copied, since the caller may reuse a batch's memory."""
        counts = features.length_per_key()
        ids = features.values()[: sum(counts)].clone().split(counts)
        lengths = features.lengths().clone().split(features.stride_per_key())
        weights: Any = [None] * len(counts)
        if self._is_pooled and (given := sample_weights(features)) is not None:
            weights = given.detach()[: sum(counts)].clone().split(counts)
        gradients = self._split_by_feature(features, gradient.detach().clone())
        if is_mean:
            pairs = zip(gradients, lengths, strict=True)
            gradients = [part / sizes.clamp(min=1)[:, None] for part, sizes in pairs]
        self._keys = features.keys()
        self._batches.append(list(map(_FeatureLookup, ids, lengths, weights, gradients)))

    def _split_by_feature(
        self, features: KeyedJaggedTensor, gradient: torch.Tensor
    ) -> list[torch.Tensor]:
        widths = [self._kernel._local_cols[table] for table in self._kernel._feature_table_map]
        if not self._is_pooled:
            return list(gradient.view(-1, widths[0]).split(features.length_per_key()))
        if not features.variable_stride_per_key():
            return list(gradient.split(widths, dim=1))
        # A variable batch's output is flat: rank by rank, and within that feature by feature.
        by_rank = zip(*features.stride_per_key_per_rank(), strict=True)
        sizes = [n * width for strides in by_rank for n, width in zip(strides, widths, strict=True)]
        parts = gradient.view(-1).split(sizes)
        return [
            torch.cat(parts[feature :: len(widths)]).view(-1, width)
            for feature, width in enumerate(widths)
        ]

    def forget_rows(self, table_index: int, rows: torch.Tensor) -> None:
        """Drop the gradients of rows that have gone to other ids since."""
        for batch in self._batches:
            for lookup, table in zip(batch, self._kernel._feature_table_map, strict=True):
                if table != table_index:
                    continue
                is_kept = ~torch.isin(lookup.ids, rows)
                if self._is_pooled:
                    lookup.weights = lookup.weights_or_ones() * is_kept
                else:
                    lookup.gradient = lookup.gradient * is_kept[:, None]

    def clear(self) -> None:
        self._batches = []

    def apply_gradients(self) -> None:
        """Run the kernel forward and backward once, on all micro-batches together."""
        if not self._batches:
            return
        module = self._kernel.emb_module
        restore_rows(self._kernel)
        features, gradient = self._as_one_batch()
        if COUNTED_PASS not in vars(module):  # It has counted a step in each forward pass.
            add_steps(module, -len(self._batches))
        self.clear()
        pooling = PoolingMode.SUM if self._is_pooled else PoolingMode.NONE
        with (
            torch.enable_grad(),
            overridden(self, "is_replaying", True),
            overridden(module, "pooling_mode", pooling),
        ):
            output = self._kernel.forward(features)
            output.backward(gradient.to(output.dtype).view_as(output))

    def _as_one_batch(self) -> tuple[KeyedJaggedTensor, torch.Tensor]:
        by_feature = list(zip(*self._batches, strict=True))
        in_order = [lookup for lookups in by_feature for lookup in lookups]
        weights = None
        if any(lookup.weights is not None for lookup in in_order):
            weights = torch.cat([lookup.weights_or_ones() for lookup in in_order])
        lengths = [torch.cat([lookup.lengths for lookup in lookups]) for lookups in by_feature]
        gradients = [torch.cat([lookup.gradient for lookup in lookups]) for lookups in by_feature]

        # The features of variable batches get empty bags, until all have as many.
        rows = max(map(len, lengths))
        lengths = [pad(part, (0, rows - len(part))) for part in lengths]
        if self._is_pooled:
            gradient = torch.cat([pad(g, (0, 0, 0, rows - len(g))) for g in gradients], dim=1)
        else:
            gradient = torch.cat(gradients)
        ids = torch.cat([lookup.ids for lookup in in_order])
        return KeyedJaggedTensor(self._keys, ids, weights, torch.cat(lengths)), gradient


def deferred_lookups(fbgemm_module: Any) -> DeferredLookups | None:
    return vars(fbgemm_module).get("_recpatch_deferred")


def forget_deferred_rows(shard: LocalShard, rows: torch.Tensor) -> None:
    """Drop what has accumulated for a shard's `rows`, which have gone to other ids."""
    if deferred := deferred_lookups(shard.kernel.emb_module):
        deferred.forget_rows(shard.index, rows)
