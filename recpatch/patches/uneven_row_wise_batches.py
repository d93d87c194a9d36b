"""Pad uneven reduce-scatters on gloo, whose backward pass needs parts of one size."""

from typing import Any

import torch
import torch.distributed as dist
from torchrec.distributed import comm_ops

from recpatch.patches._record import Hook, Original, Patch


def reduce_scatter(
    original: Original,
    input: torch.Tensor,
    input_splits: list[int],
    group: Any = None,
    codecs: Any = None,
) -> Any:
    is_even = len(set(input_splits)) == 1
    if is_even or not _is_gloo(input, group):
        return original(input, input_splits, group, codecs)
    padded_size = max(input_splits)
    local_size = input_splits[dist.get_rank(group)]
    zeros = input.new_zeros(padded_size, *input.shape[1:])
    padded_parts = []
    for part in input.split(input_splits):
        padded_parts += [part, zeros[len(part) :]]
    request = original(torch.cat(padded_parts), [padded_size] * len(input_splits), group, codecs)
    request.callbacks.append(lambda reduced: reduced[:local_size])
    return request


def reduce_scatter_per_feature(
    original: Original,
    input: torch.Tensor,
    batch_size_per_rank_per_feature: list[list[int]],
    embedding_dims: list[int],
    group: Any = None,
    codecs: Any = None,
) -> Any:
    """Send a variable batch's flat output through the padded `reduce_scatter` above."""
    if not batch_size_per_rank_per_feature or not _is_gloo(input, group):
        return original(input, batch_size_per_rank_per_feature, embedding_dims, group, codecs)
    splits = [
        sum(size * dim for size, dim in zip(batch_sizes, embedding_dims, strict=False))
        for batch_sizes in batch_size_per_rank_per_feature
    ]
    return comm_ops.reduce_scatter_v_pooled(input, splits, group, codecs)


def _is_gloo(tensor: torch.Tensor, group: Any) -> bool:
    return f"{tensor.device.type}:gloo" in dist.get_backend_config(group)


PATCH = Patch(
    fault=(
        "When the ranks' batches differ in size, tables that are split by row use an uneven "
        "`all_gather` in the backward pass, which gloo does not support."
    ),
    fix="On gloo each rank's part is padded to the longest, and cut back afterwards.",
    example="a backward pass with 3 rows on one rank and 1 on the other",
    stock="a crash",
    right="no error",
    hooks=(
        Hook("torchrec.distributed.comm_ops:reduce_scatter_v_pooled", reduce_scatter),
        Hook(
            "torchrec.distributed.comm_ops:reduce_scatter_v_per_feature_pooled",
            reduce_scatter_per_feature,
        ),
    ),
)
