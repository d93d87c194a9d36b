"""The one rule that splits a size over ranks."""

from itertools import accumulate

import torch


def split_sizes(total: int, parts: int, multiple: int = 1) -> list[int]:
    """Nearly equal sizes that add up to `total`, the larger ones first.

    Each is a multiple of `multiple`, but for the last that is not empty, which takes what is left.
    """
    if total < 0 or parts < 1 or multiple < 1:
        raise ValueError(f"cannot split {total} into {parts} parts in multiples of {multiple}")
    blocks, remainder = divmod(total, multiple)
    sizes = [(blocks // parts + (part < blocks % parts)) * multiple for part in range(parts)]
    sizes[min(blocks, parts - 1)] += remainder
    return sizes


def spans(sizes: list[int], start: int = 0) -> list[tuple[int, int]]:
    """(start, size) of consecutive parts."""
    return list(zip(accumulate(sizes, initial=start), sizes, strict=False))


def owners(indices: torch.Tensor, sizes: list[int]) -> torch.Tensor:
    """The part that each index falls in."""
    ends = torch.tensor(list(accumulate(sizes)), device=indices.device)
    return torch.bucketize(indices.contiguous(), ends, right=True)


def divide(name: str, size: int, by_name: str, by: int) -> int:
    if by < 1 or size % by:
        raise ValueError(f"{name} ({size}) must be a multiple of {by_name} ({by})")
    return size // by
