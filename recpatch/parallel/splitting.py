"""Split a size over the ranks. Every parallel layer uses the same rule."""

from itertools import accumulate

import torch

# The start and the size of a slice.
Span = tuple[int, int]


def split_sizes(total: int, parts: int, multiple: int = 1) -> list[int]:
    """Split `total` into nearly equal sizes, the larger ones first.

    Args:
        total: The size to split.
        parts: The number of parts, which is usually the number of ranks.
        multiple: Every size is a multiple of this, except that the last size above 0 also takes
            the remainder.

    Returns:
        `parts` sizes that add up to `total`. The last ones may be 0.

    Raises:
        ValueError: If `total` is negative, or `parts` or `multiple` is less than 1.
    """
    if total < 0 or parts < 1 or multiple < 1:
        raise ValueError(f"cannot split {total} into {parts} parts in multiples of {multiple}")
    blocks, remainder = divmod(total, multiple)
    blocks_per_part, extra_blocks = divmod(blocks, parts)
    sizes = [blocks_per_part * multiple] * parts
    for part in range(extra_blocks):
        sizes[part] += multiple
    # The remainder goes to the first part that has no block, or else to the last part.
    sizes[min(blocks, parts - 1)] += remainder
    return sizes


def consecutive_spans(sizes: list[int], start: int = 0) -> list[Span]:
    """Return the (start, size) of slices that follow one another from `start` on."""
    starts = accumulate(sizes, initial=start)
    return list(zip(starts, sizes, strict=False))


def owner_ranks(indices: torch.Tensor, shard_sizes: list[int]) -> torch.Tensor:
    """Return the rank whose shard holds each index, if the ranks hold consecutive slices."""
    # A blocking copy to a GPU would wait for all that the GPU has yet to do.
    shard_ends = torch.tensor(list(accumulate(shard_sizes))).to(indices.device, non_blocking=True)
    return torch.bucketize(indices.contiguous(), shard_ends, right=True)


def divide_exactly(size_name: str, size: int, divisor_name: str, divisor: int) -> int:
    """Return `size // divisor`, or raise a ValueError with both names if there is a remainder."""
    if divisor < 1 or size % divisor != 0:
        raise ValueError(f"{size_name} ({size}) must be a multiple of {divisor_name} ({divisor})")
    return size // divisor
