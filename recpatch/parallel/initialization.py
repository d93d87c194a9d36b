"""Initialize a shard with the values that the full tensor would get, without allocating that."""

import math
from collections.abc import Callable, Iterator

import torch

from recpatch.parallel.base import Layout

# About how many values of the full tensor exist at a time.
_BLOCK_VALUES = 2**20
# torch draws normal values in groups of 16. Blocks give the same values as a single draw only if
# each has at least 16 values, and all but the last have a multiple of 16.
_ROW_MULTIPLE = 16


@torch.no_grad()
def init_shard(
    shard: torch.Tensor, layout: Layout, rank: int, init_fn: Callable[[torch.Tensor], object]
) -> None:
    """Fill the shard of `rank` with its part of what `init_fn` would write to the full tensor.

    The full tensor is drawn on the CPU, one block of rows at a time. The CPU's generator ends in
    the same state as after a single draw, so later layers get the same values too.
    """
    if shard.is_meta:
        return
    for block_start, block_stop in _row_blocks(layout.shape):
        block_shape = (block_stop - block_start, *layout.shape[1:])
        block = torch.empty(block_shape, dtype=shard.dtype, device="cpu")
        init_fn(block)
        if layout.dim != 0:
            shard[block_start:block_stop] = layout.cut(block, rank)
            continue

        span_sizes = [size for _, size in layout.spans[rank]]
        for (span_start, _), rows in zip(layout.spans[rank], shard.split(span_sizes), strict=True):
            _copy_overlap(block, block_start, rows, span_start)


def _row_blocks(shape: tuple[int, ...]) -> Iterator[tuple[int, int]]:
    """Return the (start, stop) of each block of rows."""
    num_rows = shape[0]
    values_per_row = max(1, math.prod(shape[1:]))
    rows_per_block = max(1, _BLOCK_VALUES // values_per_row // _ROW_MULTIPLE) * _ROW_MULTIPLE
    # No block starts so late that it would have fewer than _ROW_MULTIPLE rows.
    latest_start = max(0, num_rows - _ROW_MULTIPLE)
    starts = range(0, latest_start + 1, rows_per_block)
    return zip(starts, [*starts[1:], num_rows], strict=True)


def _copy_overlap(
    source: torch.Tensor, source_start: int, target: torch.Tensor, target_start: int
) -> None:
    """Copy the rows that two slices of one tensor have in common, given where each starts."""
    start = max(source_start, target_start)
    stop = min(source_start + len(source), target_start + len(target))
    if start < stop:
        rows = source[start - source_start : stop - source_start]
        target[start - target_start : stop - target_start] = rows
