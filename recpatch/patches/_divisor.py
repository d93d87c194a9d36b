"""Turn pooled sums into means: one divisor for each output key, from that key's own table."""

from collections import Counter
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torchrec import KeyedJaggedTensor, PoolingType

from recpatch.patches._features import index_tensor, positions, sample_weights

# A rank sees only part of a bag under these, so their kernels sum even where a mean is asked for.
SPLIT_BY_ROW = ("row_wise", "table_row_wise", "grid_shard")


@dataclass(frozen=True)
class MeanColumns:
    """Where some mean-pooled features land in a sharded collection's output."""

    features: list[str]
    # For each output column, its index in `features`; one past the end where it has none.
    sources: torch.Tensor

    def bag_totals(self, batch: KeyedJaggedTensor, weights: torch.Tensor | None) -> torch.Tensor:
        """[features, rows]: the sum of each bag's weights, or without weights its length."""
        if weights is None:
            totals = batch.lengths().float()
        else:
            offsets = batch.offsets().int()
            totals = torch.ops.fbgemm.segment_sum_csr(1, offsets, weights.detach().float())
        keys = positions(batch.keys(), self.features)
        if not batch.variable_stride_per_key():
            totals = totals.view(len(batch.keys()), batch.stride())
            return totals.index_select(0, index_tensor(keys, totals.device))
        starts = [0, *accumulate(batch.stride_per_key())]
        inverse_keys, inverse = batch.inverse_indices()
        pairs = zip(keys, positions(inverse_keys, self.features), strict=True)
        return torch.stack([totals[starts[key] :][inverse[row]] for key, row in pairs])

    def spread(self, divisors: torch.Tensor) -> torch.Tensor:
        """[rows, output columns] from [features, rows]. A divisor of 0 gives a mean of zeros."""
        divisors = divisors.masked_fill(divisors == 0, torch.inf)
        padded = torch.cat([divisors, divisors.new_ones(1, divisors.shape[1])])
        return padded.index_select(0, self.sources).T


def mean_columns(sharded: Any, *, split_by_row: bool) -> MeanColumns | None:
    """The mean-pooled outputs whose tables are, or are not, split by row."""
    cache = sharded.__dict__.setdefault("_recpatch_mean_columns", {})
    names, columns = cache.get(split_by_row, (None, None))
    if names is not sharded._embedding_names:  # Resharding makes a new list.
        columns = _find_mean_columns(sharded, split_by_row)
        cache[split_by_row] = sharded._embedding_names, columns
    return columns


def pooling_weights(sharded: Any, batch: KeyedJaggedTensor) -> torch.Tensor | None:
    """None under a feature processor, which replaces the batch's weights with its own."""
    return None if getattr(sharded, "_recpatch_is_processed", False) else sample_weights(batch)


def set_divisor(
    sharded: Any, ctx: Any, batch: KeyedJaggedTensor, weights: torch.Tensor | None
) -> None:
    """Have the sums of this batch's row-split tables divided when they arrive."""
    if columns := mean_columns(sharded, split_by_row=True):
        ctx.divisor = columns.spread(columns.bag_totals(batch, weights))
        sharded._has_mean_pooling_callback = True


def _find_mean_columns(sharded: Any, split_by_row: bool) -> MeanColumns | None:
    configs = sharded._embedding_bag_configs
    uses = Counter(feature for config in configs for feature in config.feature_names)
    feature_of = {
        f"{feature}@{config.name}" if uses[feature] > 1 else feature: feature
        for config in configs
        if config.pooling.value == PoolingType.MEAN.value
        and (sharded.module_sharding_plan[config.name].sharding_type in SPLIT_BY_ROW)
        == split_by_row
        for feature in config.feature_names
    }
    if not feature_of:
        return None
    index = {output: position for position, output in enumerate(feature_of)}
    sources = tuple(
        index.get(output, len(index))
        for output, width in zip(sharded._embedding_names, sharded._embedding_dims, strict=True)
        for _ in range(width)
    )
    device = sharded._device or torch.device("cpu")
    return MeanColumns(list(feature_of.values()), index_tensor(sources, device))
