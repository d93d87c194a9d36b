"""Stand-ins for the fused optimizer and for DDP, for tables that every rank holds in full."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd import Variable
from torch.nn.parallel import DistributedDataParallel
from torchrec.optim.fused import FusedOptimizer

from recpatch.patches._accumulation import accumulation_of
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
        if self._rule.unsupported:
            raise ValueError(
                f"data-parallel table {table!r} cannot follow its optimizer's "
                f"{', '.join(self._rule.unsupported)}: only SGD, Adagrad, row-wise Adagrad and "
                "Adam are supported, with FBGEMM's options other than clipping and counters"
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
        if self._weight.grad is not None:  # Accumulation leaves a gradient between passes.
            self._weight.grad.zero_()

    def set_optimizer_step(self, step: int) -> None:
        self.steps.fill_(step)

    @torch.no_grad()
    def update(self) -> None:
        gradient = self._weight.grad
        if gradient is None:  # A frozen table has none.
            return
        self.steps += 1
        weight = self._weight.data
        direction = self._rule.direction(weight, gradient.float(), self.moments, int(self.steps))
        weight.sub_(direction.to(weight.dtype), alpha=self._rule.learning_rate)
        gradient.zero_()


class ReplicatedLookup(DistributedDataParallel):
    """Averages the tables' gradients and updates the tables after every backward pass.

    DDP itself averages only in the first backward pass after a forward pass. This remains one of
    its subclasses since TorchRec looks for that, and so that DDP's `no_sync` is found and obeyed.
    """

    optimizers: list[ReplicaOptimizer]
    _has_local_gradients = False

    def forward(self, features: Any) -> torch.Tensor:
        output = self.module(features)
        if output.requires_grad:
            output.register_hook(partial(self._on_backward, self.require_backward_grad_sync))
        return output

    def _on_backward(self, may_sync: bool, gradient: torch.Tensor) -> None:
        self._has_local_gradients = True
        if not may_sync:
            return
        accumulation = accumulation_of(self)
        if accumulation is None:
            Variable._execution_engine.queue_callback(self.apply_gradients)
        else:
            accumulation.defer(self)

    def apply_gradients(self) -> None:
        if not self._has_local_gradients:  # This pass has used the tables twice.
            return
        self._has_local_gradients = False
        for kernel in self.module._emb_modules:
            gradient = kernel.emb_module.weights.grad
            if gradient is not None:
                dist.all_reduce(gradient.div_(self.process_group.size()), group=self.process_group)
        for optimizer in self.optimizers:
            optimizer.update()
