"""The ranks over which a layer is sharded, and the collectives between them."""

from typing import Any

import torch
import torch.distributed as dist

from recpatch.distributed.groups import Group, collective_device, global_rank, members


class RankGroup:
    """A process group, or this rank alone. Every member must call each of its collectives.

    A module that holds a RankGroup can be deep-copied. One that holds a ProcessGroup cannot.

    Args:
        group: The process group. The default is all ranks.
        alone: Make a group of this rank only, whose collectives send nothing.

    Attributes:
        members: The global ranks, in the group's order.
        rank: This rank's position in `members`.
        size: The number of members.
    """

    def __init__(self, group: Group = None, *, alone: bool = False) -> None:
        self.group = group
        self.members = [global_rank()] if alone else members(group)
        self.rank = self.members.index(global_rank())
        self.size = len(self.members)

    @classmethod
    def of(cls, group: "Group | RankGroup") -> "RankGroup":
        """Wrap a process group. A RankGroup is returned as it is."""
        return group if isinstance(group, RankGroup) else cls(group)

    def __deepcopy__(self, memo: Any) -> "RankGroup":
        return self

    def all_gather_ints(self, *numbers: int) -> list[list[int]]:
        """Return one list for each argument, which holds every rank's value of that argument."""
        if self.size == 1:
            return [[number] for number in numbers]
        local = torch.tensor(numbers, device=collective_device(self.group))
        per_rank = [torch.empty_like(local) for _ in self.members]
        dist.all_gather(per_rank, local, self.group)
        return torch.stack(per_rank, dim=1).tolist()

    def reduce(self, values: torch.Tensor, op: Any = dist.ReduceOp.SUM) -> torch.Tensor:
        """All-reduce `values` in place, and return them."""
        if self.size > 1:
            dist.all_reduce(values, op, self.group)
        return values

    def all_to_all(
        self, rows: torch.Tensor, send_counts: list[int], receive_counts: list[int]
    ) -> torch.Tensor:
        """Send consecutive blocks of `rows` to the ranks, and return their blocks in rank order."""
        if self.size == 1:
            return rows.clone()
        received = rows.new_empty(sum(receive_counts), *rows.shape[1:])
        dist.all_to_all_single(received, rows.contiguous(), receive_counts, send_counts, self.group)
        return received

    def exchange_counts(
        self, send_counts: list[int], *extras: int
    ) -> tuple[list[int], list[list[int]]]:
        """Prepare an all-to-all, and gather further integers in the same collective.

        Args:
            send_counts: How many rows this rank will send to each rank.
            *extras: Integers to gather, such as flags for bad input.

        Returns:
            How many rows each rank will send here, and what `all_gather_ints(*extras)` returns.
        """
        gathered = self.all_gather_ints(*send_counts, *extras)
        return gathered[self.rank], gathered[self.size :]
