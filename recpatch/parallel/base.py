"""The base class of layers whose parameters are sharded, and the description of their shards."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from recpatch.distributed.groups import Group
from recpatch.distributed.rank_group import RankGroup
from recpatch.parallel.splitting import Span, consecutive_spans


@dataclass(frozen=True)
class Layout:
    """How a tensor is sharded over the ranks along one dimension.

    Attributes:
        shape: The shape of the full tensor.
        dim: The dimension that is sharded.
        spans: For each rank, the (start, size) of the slices along `dim` that it holds. Its
            shard is the concatenation of those slices.
    """

    shape: tuple[int, ...]
    dim: int
    spans: list[list[Span]]

    @classmethod
    def contiguous(cls, shape: tuple[int, ...], dim: int, sizes: list[int]) -> "Layout":
        """Return the layout in which the ranks hold consecutive slices of the given sizes."""
        return cls(shape, dim, [[span] for span in consecutive_spans(sizes)])

    def sizes(self) -> list[int]:
        """Return the size of each rank's shard along `dim`."""
        return [sum(size for _, size in rank_spans) for rank_spans in self.spans]

    def local_shape(self, rank: int) -> tuple[int, ...]:
        shape = list(self.shape)
        shape[self.dim] = self.sizes()[rank]
        return tuple(shape)

    def cut(self, full: torch.Tensor, rank: int) -> torch.Tensor:
        """Return a copy of the shard of `rank`, given the full tensor."""
        slices = [full.narrow(self.dim, start, size) for start, size in self.spans[rank]]
        return torch.cat(slices, self.dim)

    def join(self, shards: list[torch.Tensor]) -> torch.Tensor:
        """Return the full tensor, given the shards of all ranks."""
        slices: list[tuple[int, torch.Tensor]] = []
        for shard, rank_spans in zip(shards, self.spans, strict=True):
            starts = [start for start, _ in rank_spans]
            sizes = [size for _, size in rank_spans]
            slices.extend(zip(starts, shard.split(sizes, self.dim), strict=True))
        slices.sort(key=lambda start_and_values: start_and_values[0])
        return torch.cat([values for _, values in slices], self.dim)


class ParallelModule(nn.Module):
    """A layer whose parameters differ between ranks.

    Its backward pass gives each parameter its complete gradient, so DDP must not all-reduce them.
    `load_state_dict` accepts this rank's shard of a parameter, or the full tensor.

    Args:
        group: The ranks over which the layer is sharded. None stands for all ranks.
        sums_losses: Whether each rank has its own batch and loss, so that the gradients are those
            of the sum of the losses. Otherwise all ranks compute the same loss.

    Attributes:
        team: `group`, as a RankGroup.
        layouts: The layout of each parameter that is a shard of a larger tensor, by name.
    """

    def __init__(self, group: Group | RankGroup, *, sums_losses: bool) -> None:
        super().__init__()
        self.team = RankGroup.of(group)
        self.sums_losses = sums_losses
        self.layouts: dict[str, Layout] = {}

    def distinct_parameters(self) -> Iterator[nn.Parameter]:
        """Yield the parameters that are not replicated on the other ranks of the group."""
        for name, parameter in self.named_parameters():
            if name in self.layouts:
                yield parameter

    def own_part(self, name: str, value: Any) -> Any:
        """Return this rank's shard of a parameter's entry in a state dict.

        Args:
            name: The name of a parameter in `layouts`.
            value: The full tensor, a ShardedTensor, or this rank's shard. Anything else is
                returned as it is, for `load_state_dict` to reject.
        """
        layout = self.layouts[name]
        if hasattr(value, "local_shards"):
            slices = [shard.tensor for shard in value.local_shards()]
            if not slices:
                slices = [getattr(self, name).narrow(layout.dim, 0, 0)]
            return torch.cat(slices, layout.dim)
        if isinstance(value, torch.Tensor) and value.shape == layout.shape:
            return layout.cut(value, self.team.rank)
        return value

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        for name in self.layouts:
            key = prefix + name
            if key in state_dict:
                state_dict[key] = self.own_part(name, state_dict[key])
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def keys_of(root: nn.Module, parameter: nn.Parameter) -> list[str]:
    """Return the keys of `parameter` in the state dict of `root`. A tied one has several."""
    named_parameters = root.named_parameters(remove_duplicate=False)
    return [key for key, candidate in named_parameters if candidate is parameter]


def parallel_modules(root: nn.Module) -> Iterator[tuple[str, ParallelModule]]:
    """Yield each layer that is sharded over several ranks, after the prefix of its keys."""
    for path, module in root.named_modules(remove_duplicate=False):
        if isinstance(module, ParallelModule) and module.team.size > 1:
            prefix = f"{path}." if path else ""
            yield prefix, module
