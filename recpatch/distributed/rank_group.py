"""The ranks that share a layer."""

from typing import Any

import torch
import torch.distributed as dist

from recpatch.distributed.groups import Group, collective_device, global_rank, members


class RankGroup:
    """A process group, or this rank alone. Unlike a group, it lets a module be copied."""

    def __init__(self, group: Group = None, *, alone: bool = False) -> None:
        self.group = group
        self.members = [global_rank()] if alone else members(group)
        self.rank, self.size = self.members.index(global_rank()), len(self.members)

    @classmethod
    def of(cls, group: "Group | RankGroup") -> "RankGroup":
        return group if isinstance(group, RankGroup) else cls(group)

    def __deepcopy__(self, memo: Any) -> "RankGroup":
        return self

    def all_gather_ints(self, *numbers: int) -> list[list[int]]:
        """Collective: for each of the numbers, every rank's."""
        if self.size == 1:
            return [[number] for number in numbers]
        own = torch.tensor(numbers, device=collective_device(self.group))
        parts = [torch.empty_like(own) for _ in self.members]
        dist.all_gather(parts, own, self.group)
        return torch.stack(parts, dim=1).tolist()

    def reduce(self, values: torch.Tensor, op: Any = dist.ReduceOp.SUM) -> torch.Tensor:
        """Collective, in place."""
        if self.size > 1:
            dist.all_reduce(values, op, self.group)
        return values

    def all_to_all(
        self, rows: torch.Tensor, outgoing: list[int], incoming: list[int]
    ) -> torch.Tensor:
        """Collective: send consecutive runs of rows to the ranks, and receive theirs in order."""
        if self.size == 1:
            return rows.clone()
        arrived = rows.new_empty(sum(incoming), *rows.shape[1:])
        dist.all_to_all_single(arrived, rows.contiguous(), incoming, outgoing, self.group)
        return arrived

    def counts(self, outgoing: list[int], *flags: int) -> tuple[list[int], list[list[int]]]:
        """Collective: how many rows each rank will send here, and every rank's flags."""
        shared = self.all_gather_ints(*outgoing, *flags)
        return shared[self.rank], shared[self.size :]
