"""A module whose parameters differ between ranks, as DistributedModelParallel needs to know it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from recpatch.distributed.groups import Group
from recpatch.distributed.rank_group import RankGroup


@dataclass(frozen=True)
class Layout:
    """How a tensor of `shape` is cut along `dim`: for each rank, its spans as (start, size)."""

    shape: tuple[int, ...]
    dim: int
    spans: list[list[tuple[int, int]]]

    def sizes(self) -> list[int]:
        return [sum(size for _, size in spans) for spans in self.spans]

    def local_shape(self, rank: int) -> tuple[int, ...]:
        return (*self.shape[: self.dim], self.sizes()[rank], *self.shape[self.dim + 1 :])

    def cut(self, whole: torch.Tensor, rank: int) -> torch.Tensor:
        return torch.cat([whole.narrow(self.dim, *span) for span in self.spans[rank]], self.dim)

    def join(self, parts: list[torch.Tensor]) -> torch.Tensor:
        pieces = [
            (start, piece)
            for part, spans in zip(parts, self.spans, strict=True)
            for (start, _), piece in zip(
                spans, part.split([n for _, n in spans], self.dim), strict=True
            )
        ]
        return torch.cat([piece for _, piece in sorted(pieces, key=lambda p: p[0])], self.dim)


class ParallelModule(nn.Module):
    """Its backward pass leaves each parameter with its whole gradient, so DDP must keep out."""

    def __init__(self, group: Group | RankGroup, *, sums_losses: bool) -> None:
        """With `sums_losses` each rank has its own loss, and gradients are those of their sum."""
        super().__init__()
        self.team, self.sums_losses = RankGroup.of(group), sums_losses
        # Of those parameters that are cut from a larger one.
        self.layouts: dict[str, Layout] = {}

    def distinct_parameters(self) -> Iterator[nn.Parameter]:
        """Those of which no other rank of the team has a copy."""
        return (p for name, p in self.named_parameters() if name in self.layouts)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        for name in self.layouts:
            if prefix + name in state_dict:
                state_dict[prefix + name] = self.own_part(name, state_dict[prefix + name])
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def own_part(self, name: str, value: Any) -> Any:
        """Of a parameter's entry in a state dict, which may be whole, sharded or cut already."""
        layout = self.layouts[name]
        if hasattr(value, "local_shards"):
            nothing = getattr(self, name).narrow(layout.dim, 0, 0)
            return torch.cat([s.tensor for s in value.local_shards()] or [nothing], layout.dim)
        is_whole = isinstance(value, torch.Tensor) and value.shape == layout.shape
        return layout.cut(value, self.team.rank) if is_whole else value


def keys_of(root: nn.Module, parameter: nn.Parameter) -> list[str]:
    """More than one, if it is tied into another module."""
    return [key for key, p in root.named_parameters(remove_duplicate=False) if p is parameter]


def parallel_modules(root: nn.Module) -> Iterator[tuple[str, ParallelModule]]:
    """Those that really span ranks, each with the prefix of its keys in a state dict."""
    for path, module in root.named_modules(remove_duplicate=False):
        if isinstance(module, ParallelModule) and module.team.size > 1:
            yield f"{path}." if path else "", module
