"""FBGEMM's update rules in plain PyTorch, for a table that every rank holds whole."""

from typing import Any

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec.optim.fused import FusedOptimizer

_SGD, _ADAM = EmbOptimType.EXACT_SGD, EmbOptimType.ADAM
_ADAGRAD, _ROWWISE_ADAGRAD = EmbOptimType.EXACT_ADAGRAD, EmbOptimType.EXACT_ROWWISE_ADAGRAD
_FBGEMM_DEFAULTS = {
    "optimizer": _SGD,
    "learning_rate": 0.01,
    "eps": 1e-8,
    "beta1": 0.9,
    "beta2": 0.999,
    "weight_decay": 0.0,
}


class ReplicaOptimizer(FusedOptimizer):
    """Like a fused optimizer: `step` only hands on the learning rate, and backward updates."""

    def __init__(self, table: str, key: str, weight: torch.Tensor, options: dict[str, Any]) -> None:
        self._weight, self._options = weight, {**_FBGEMM_DEFAULTS, **options}
        self._kind, self._steps = self._options["optimizer"], 0
        self._learning_rate = self._options["learning_rate"]
        mode = self._options.get("weight_decay_mode")
        self._decay_mode = "NONE" if mode is None else mode.name
        if (
            self._kind not in (_SGD, _ADAGRAD, _ROWWISE_ADAGRAD, _ADAM)
            or self._decay_mode not in ("NONE", "L2", "DECOUPLE")
            or options.get("gradient_clipping")
            or options.get("max_norm")
        ):
            raise ValueError(
                f"data-parallel table {table!r} cannot follow its optimizer: only SGD, Adagrad, "
                "row-wise Adagrad and Adam can be, without clipping or counters; shard the table"
            )
        shape = weight.shape[:1] if self._kind == _ROWWISE_ADAGRAD else weight.shape
        count = {_SGD: 0, _ADAM: 2}.get(self._kind, 1)
        self._moments = [torch.zeros(shape, device=weight.device) for _ in range(count)]
        names = [f"{table}.momentum1", f"{table}.exp_avg_sq"]  # As a sharded table's are called.
        super().__init__(
            {key: weight},
            {weight: dict(zip(names, self._moments, strict=False))},
            [{"params": [weight], "lr": self._learning_rate}],
        )

    def step(self, closure: Any = None) -> None:
        self._learning_rate = self.param_groups[0]["lr"]

    def zero_grad(self, set_to_none: bool = False) -> None:
        self.step()

    def set_optimizer_step(self, step: int) -> None:
        self._steps = step

    @torch.no_grad()
    def update(self, gradient: torch.Tensor) -> None:
        self._steps += 1
        weight, gradient = self._weight.data, gradient.float()
        if self._kind == _SGD:
            direction = gradient
        elif self._kind == _ADAGRAD:
            squares = self._moments[0].addcmul_(gradient, gradient)
            direction = gradient / (squares.sqrt() + self._options["eps"])
        elif self._kind == _ROWWISE_ADAGRAD:
            direction = self._rowwise_adagrad(weight, gradient)
        else:
            direction = self._adam(weight, gradient)
        weight.sub_(direction.to(weight.dtype), alpha=self._learning_rate)

    def _decay(self, weight: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
        return self._options["weight_decay"] * weight * _looked_up(gradient)

    def _rowwise_adagrad(self, weight: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
        if self._decay_mode == "L2":
            gradient = gradient + self._decay(weight, gradient)
        squares = self._moments[0].add_(gradient.square().mean(dim=1))
        direction = gradient / (squares.sqrt() + self._options["eps"])[:, None]
        if self._decay_mode == "DECOUPLE":
            direction += self._decay(weight, gradient)
        return direction

    def _adam(self, weight: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
        (mean, squares), rows = self._moments, _looked_up(gradient)
        beta1, beta2 = self._options["beta1"], self._options["beta2"]
        mean.lerp_(gradient, rows * (1 - beta1))
        squares.lerp_(gradient.square(), rows * (1 - beta2))
        spread = (squares / (1 - beta2**self._steps)).sqrt() + self._options["eps"]
        return rows * mean / (1 - beta1**self._steps) / spread + self._decay(weight, gradient)


def _looked_up(gradient: torch.Tensor) -> torch.Tensor:
    """A fused kernel leaves the rows that were not in the batch alone."""
    return gradient.ne(0).any(dim=1, keepdim=True)
