"""What a verification found."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from recpatch.distributed.groups import Group, global_rank, group_size


@dataclass(frozen=True)
class Difference:
    step: int
    rank: int
    # "output", "update" or "gradient"
    what: str
    # Both are None for the dense part. A table's update names all of its features.
    table: str | None
    feature: str | None
    sharded: float
    unsharded: float
    note: str = ""

    def __str__(self) -> str:
        where = (
            f"table {self.table!r}, feature {self.feature!r}" if self.table else "the dense part"
        )
        return (
            f"The {self.what} of {where} differs in step {self.step} on rank {self.rank}: "
            f"{self.sharded:.6g} sharded, {self.unsharded:.6g} unsharded. {self.note}"
        ).strip()


@dataclass(frozen=True)
class Verification:
    """True if nothing differed. Prints what was compared, or the first difference."""

    steps: int
    tables: list[str]
    difference: Difference | None = None
    not_compared: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return self.difference is None

    def __str__(self) -> str:
        if self.difference:
            return str(self.difference)
        agreed = f"Sharded and unsharded agree over {self.steps} steps: {', '.join(self.tables)}."
        return "\n".join([agreed, *(f"Not compared: {what}." for what in self.not_compared)])


class Differs(Exception):
    """Raised on every rank at once, to leave the step that showed it."""

    def __init__(self, difference: Difference) -> None:
        super().__init__(str(difference))
        self.difference = difference


class Comparator:
    """Notes this rank's first difference, and has all ranks settle on one."""

    def __init__(self, group: Group) -> None:
        self.group, self.step = group, 1
        self.not_compared: dict[str, None] = {}
        self._first: tuple[int, Difference] | None = None
        self._comparisons = 0

    def compare(
        self,
        sharded: torch.Tensor,
        unsharded: torch.Tensor,
        allowed: torch.Tensor | float,
        **where: Any,
    ) -> None:
        self._comparisons += 1
        sharded, unsharded = sharded.detach().cpu().float(), unsharded.detach().cpu().float()
        if self._first:
            return
        if sharded.shape != unsharded.shape:
            where["note"] = f"These are sizes: {list(sharded.shape)} and {list(unsharded.shape)}."
            values = [float(sharded.numel()), float(unsharded.numel())]
        else:
            excess = ((sharded - unsharded).abs() - allowed).nan_to_num(torch.inf).flatten()
            if not (excess > 0).any():
                return
            values = [float(side.flatten()[excess.argmax()]) for side in (sharded, unsharded)]
        found = Difference(
            self.step, global_rank(), sharded=values[0], unsharded=values[1], **where
        )
        self._first = self._comparisons, found

    def settle(self) -> None:
        """Collective: raise Differs on all ranks if any has noted a difference."""
        if noted := [first for first in self.from_all(self._first) if first]:
            raise Differs(min(noted, key=lambda first: first[0])[1])

    def from_all(self, value: Any) -> list[Any]:
        values = [None] * group_size(self.group)
        dist.all_gather_object(values, value, self.group)
        return values


def magnitude(values: torch.Tensor) -> float:
    return float(values.detach().abs().max()) if values.numel() else 0.0
