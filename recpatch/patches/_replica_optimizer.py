"""A stand-in for the fused optimizer, for a data-parallel table, which every rank holds in full."""

from typing import Any

import torch
from torchrec.optim.fused import FusedOptimizer

from recpatch.patches._update_rule import UpdateRule


class ReplicaOptimizer(FusedOptimizer):
    """Acts like a fused optimizer: the backward pass calls `update`, and `step` only sets the rate.

    Attributes:
        kind: FBGEMM's type of the optimizer.
        steps: How many updates it has made.
        moments: Its state, such as Adagrad's sums.
    """

    def __init__(self, table: str, key: str, weight: torch.Tensor, options: dict[str, Any]) -> None:
        self._weight = weight
        self._rule = UpdateRule(options)
        if not self._rule.is_supported:
            raise ValueError(
                f"data-parallel table {table!r} cannot follow its optimizer: only SGD, Adagrad, "
                "row-wise Adagrad and Adam are supported, without clipping or counters; use one "
                "of those, or shard the table"
            )
        self.kind = self._rule.kind
        self.steps = torch.tensor(0, device="cpu")
        self.moments = self._rule.new_moments(weight)
        # A sharded table's state has these names.
        names = [f"{table}.momentum1", f"{table}.exp_avg_sq"]
        state = {weight: dict(zip(names, self.moments, strict=False))}
        param_groups = [{"params": [weight], "lr": self._rule.learning_rate}]
        super().__init__({key: weight}, state, param_groups)

    def step(self, closure: Any = None) -> None:
        self._rule.learning_rate = self.param_groups[0]["lr"]

    def zero_grad(self, set_to_none: bool = False) -> None:
        self.step()  # TorchRec's fused optimizer sets the rate here too.

    def set_optimizer_step(self, step: int) -> None:
        self.steps.fill_(step)

    @torch.no_grad()
    def update(self, gradient: torch.Tensor) -> None:
        self.steps += 1
        weight = self._weight.data
        direction = self._rule.direction(weight, gradient.float(), self.moments, int(self.steps))
        weight.sub_(direction.to(weight.dtype), alpha=self._rule.learning_rate)
