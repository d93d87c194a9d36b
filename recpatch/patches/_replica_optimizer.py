"""A fused optimizer's stand-in, for a table that every rank holds whole."""

from typing import Any

import torch
from torchrec.optim.fused import FusedOptimizer

from recpatch.patches._update_rule import UpdateRule


class ReplicaOptimizer(FusedOptimizer):
    """Like a fused optimizer: `step` only hands on the learning rate, and backward updates."""

    def __init__(self, table: str, key: str, weight: torch.Tensor, options: dict[str, Any]) -> None:
        self._weight, self._rule = weight, UpdateRule(options)
        self.kind, self.steps = self._rule.kind, torch.tensor(0, device="cpu")
        if not self._rule.is_known:
            raise ValueError(
                f"data-parallel table {table!r} cannot follow its optimizer: only SGD, Adagrad, "
                "row-wise Adagrad and Adam can be, without clipping or counters; shard the table"
            )
        self.moments = self._rule.new_moments(weight)
        names = [f"{table}.momentum1", f"{table}.exp_avg_sq"]  # As a sharded table's are called.
        super().__init__(
            {key: weight},
            {weight: dict(zip(names, self.moments, strict=False))},
            [{"params": [weight], "lr": self._rule.learning_rate}],
        )

    def step(self, closure: Any = None) -> None:
        self._rule.learning_rate = self.param_groups[0]["lr"]

    def zero_grad(self, set_to_none: bool = False) -> None:
        self.step()

    def set_optimizer_step(self, step: int) -> None:
        self.steps.fill_(step)

    @torch.no_grad()
    def update(self, gradient: torch.Tensor) -> None:
        self.steps += 1
        weight = self._weight.data
        direction = self._rule.direction(weight, gradient.float(), self.moments, int(self.steps))
        weight.sub_(direction.to(weight.dtype), alpha=self._rule.learning_rate)
