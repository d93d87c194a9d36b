"""Draw a rank's part of a tensor as if the whole had been drawn, without ever holding it."""

import math
from collections.abc import Callable

import torch

from recpatch.parallel.base import Layout

_BLOCK_VALUES = 2**20
# torch draws normal values sixteen at a time.
_GRAIN = 16


@torch.no_grad()
def draw_part(
    part: torch.Tensor, layout: Layout, rank: int, draw: Callable[[torch.Tensor], object]
) -> None:
    """Takes from the CPU's generator just what `draw(whole)` would, a block of rows at a time."""
    if part.is_meta:
        return
    rows, *rest = layout.shape
    height = max(1, _BLOCK_VALUES // max(1, math.prod(rest)) // _GRAIN) * _GRAIN
    starts = range(0, max(1, rows - _GRAIN + 1), height)
    for start, stop in zip(starts, [*starts[1:], rows], strict=True):
        draw(block := torch.empty(stop - start, *rest, dtype=part.dtype, device="cpu"))
        if layout.dim != 0:
            part[start:stop] = layout.cut(block, rank)
            continue
        at = 0
        for first, size in layout.spans[rank]:
            low, high = max(first, start), min(first + size, stop)
            if low < high:
                part[at + low - first : at + high - first] = block[low - start : high - start]
            at += size
