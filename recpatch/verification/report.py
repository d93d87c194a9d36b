"""Compare sharded with unsharded values, and report the first difference."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from recpatch.distributed.groups import Group, global_rank, group_size


@dataclass(frozen=True)
class Difference:
    """A value that differs between the sharded and the unsharded model. Prints as a sentence.

    Attributes:
        step: The step in which it differed, counting from 1.
        rank: The global rank that saw it.
        what: "output", "update", "gradient" or "quantized output".
        table: The table's name, or None for the dense part.
        feature: The feature's name, or None for the dense part. An update or a gradient names
            all of its table's features.
        sharded: The sharded model's value, where it exceeds the tolerance the most.
        unsharded: The unsharded model's value at the same place.
        note: A likely cause or a further detail, if there is one.
    """

    step: int
    rank: int
    what: str
    table: str | None
    feature: str | None
    sharded: float
    unsharded: float
    note: str = ""

    def __str__(self) -> str:
        part = f"table {self.table!r}, feature {self.feature!r}" if self.table else "the dense part"
        return (
            f"The {self.what} of {part} differs in step {self.step} on rank {self.rank}: "
            f"{self.sharded:.6g} sharded, {self.unsharded:.6g} unsharded. {self.note}"
        ).strip()


@dataclass(frozen=True)
class Verification:
    """The result of `verify`. It is true if nothing differed, and prints as a short report.

    Attributes:
        steps: How many steps were compared, including the one that differed.
        tables: The names of the tables that were compared.
        difference: The first difference, or None.
        not_compared: Each part that could not be compared, with the reason.
    """

    steps: int
    tables: list[str]
    difference: Difference | None = None
    not_compared: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return self.difference is None

    def __str__(self) -> str:
        if self.difference:
            return str(self.difference)
        lines = [f"Sharded and unsharded agree over {self.steps} steps: {', '.join(self.tables)}."]
        lines.extend(f"Not compared: {part}." for part in self.not_compared)
        return "\n".join(lines)


class Differs(Exception):
    """Raised on every rank at once, to end a verification at its first difference."""

    def __init__(self, difference: Difference) -> None:
        super().__init__(str(difference))
        self.difference = difference


class Comparator:
    """Records this rank's first difference, and has all ranks agree on the earliest.

    Attributes:
        group: The ranks that take part.
        step: The current step, counting from 1. The caller advances it.
        not_compared: What `skip` was given, without repeats.
    """

    def __init__(self, group: Group) -> None:
        self.group = group
        self.step = 1
        self.not_compared: list[str] = []
        self._comparison_count = 0
        # With the number of its comparison, which is the same on every rank.
        self._first_difference: tuple[int, Difference] | None = None

    def compare(
        self,
        sharded: torch.Tensor,
        unsharded: torch.Tensor,
        allowed: torch.Tensor | float,
        *,
        what: str,
        table: str | None,
        feature: str | None,
        note: str = "",
    ) -> None:
        """Record a `Difference` if the shapes differ, or a value does by more than `allowed`."""
        self._comparison_count += 1
        if self._first_difference:
            return
        sharded = sharded.detach().cpu().float()
        unsharded = unsharded.detach().cpu().float()
        if sharded.shape != unsharded.shape:
            note = (
                "These are the numbers of values, since the shapes differ: "
                f"{list(sharded.shape)} and {list(unsharded.shape)}."
            )
            sharded_value = float(sharded.numel())
            unsharded_value = float(unsharded.numel())
        else:
            excess = ((sharded - unsharded).abs() - allowed).nan_to_num(torch.inf).flatten()
            if not (excess > 0).any():
                return
            worst = excess.argmax()
            sharded_value = float(sharded.flatten()[worst])
            unsharded_value = float(unsharded.flatten()[worst])
        difference = Difference(
            self.step, global_rank(), what, table, feature, sharded_value, unsharded_value, note
        )
        self._first_difference = (self._comparison_count, difference)

    def skip(self, description: str) -> None:
        """Record that a part could not be compared, and why."""
        if description not in self.not_compared:
            self.not_compared.append(description)

    def settle(self) -> None:
        """Raise `Differs` on all ranks if any has a difference. Every rank must call this."""
        numbered = [entry for entry in self.from_all(self._first_difference) if entry is not None]
        if numbered:
            _, earliest = min(numbered, key=lambda entry: entry[0])
            raise Differs(earliest)

    def from_all(self, value: Any) -> list[Any]:
        """Gather each rank's `value`. Every rank must call this."""
        values = [None] * group_size(self.group)
        dist.all_gather_object(values, value, self.group)
        return values


def magnitude(values: torch.Tensor) -> float:
    """Return the largest absolute value, or 0 for an empty tensor."""
    return float(values.detach().abs().max()) if values.numel() else 0.0
