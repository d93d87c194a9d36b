"""The update rules of FBGEMM's fused optimizers, in plain PyTorch."""

from typing import Any

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType

_SGD = EmbOptimType.EXACT_SGD
_ADAGRAD = EmbOptimType.EXACT_ADAGRAD
_ROWWISE_ADAGRAD = EmbOptimType.EXACT_ROWWISE_ADAGRAD
_ADAM = EmbOptimType.ADAM


class UpdateRule:
    """The update that a table's `fused_params` ask for, with FBGEMM's defaults.

    Attributes:
        kind: FBGEMM's type of the optimizer.
        learning_rate: What the caller multiplies `direction` by.
        is_supported: Whether `direction` implements this optimizer with these options.
    """

    def __init__(self, options: dict[str, Any]) -> None:
        self.kind = options.get("optimizer", _SGD)
        self.learning_rate = options.get("learning_rate", 0.01)
        self._eps = options.get("eps", 1e-8)
        self._beta1 = options.get("beta1", 0.9)
        self._beta2 = options.get("beta2", 0.999)
        self._weight_decay = options.get("weight_decay", 0.0)
        decay_mode = options.get("weight_decay_mode")
        self._decay_mode = "NONE" if decay_mode is None else decay_mode.name
        self.is_supported = (
            self.kind in (_SGD, _ADAGRAD, _ROWWISE_ADAGRAD, _ADAM)
            and self._decay_mode in ("NONE", "L2", "DECOUPLE")
            and not (options.get("gradient_clipping") or options.get("max_norm"))
        )

    def new_moments(self, weight: torch.Tensor) -> list[torch.Tensor]:
        """Return the optimizer's initial state for `weight`."""
        if self.kind == _SGD:
            return []
        shape = (len(weight),) if self.kind == _ROWWISE_ADAGRAD else weight.shape
        count = 2 if self.kind == _ADAM else 1
        return [torch.zeros(shape, device=weight.device) for _ in range(count)]

    def direction(
        self, weight: torch.Tensor, gradient: torch.Tensor, moments: list[torch.Tensor], step: int
    ) -> torch.Tensor:
        """Update `moments`, and return what to subtract from `weight` at a learning rate of 1.

        `step` counts from 1.
        """
        if self.kind == _SGD:
            return gradient
        if self.kind == _ADAGRAD:
            (square_sums,) = moments
            square_sums.addcmul_(gradient, gradient)
            return gradient / (square_sums.sqrt() + self._eps)

        # A fused kernel leaves the rows that were not in the batch alone. This mask is 0 for them.
        in_batch = gradient.ne(0).any(dim=1, keepdim=True)
        decay = self._weight_decay * weight * in_batch
        if self.kind == _ADAM:
            return self._adam_direction(gradient, moments, step, in_batch) + decay
        return self._row_wise_adagrad_direction(gradient, moments, decay)

    def _adam_direction(
        self, gradient: torch.Tensor, moments: list[torch.Tensor], step: int, in_batch: torch.Tensor
    ) -> torch.Tensor:
        exp_avg, exp_avg_sq = moments
        exp_avg.lerp_(gradient, in_batch * (1 - self._beta1))
        exp_avg_sq.lerp_(gradient.square(), in_batch * (1 - self._beta2))
        denominator = (exp_avg_sq / (1 - self._beta2**step)).sqrt() + self._eps
        return in_batch * exp_avg / (1 - self._beta1**step) / denominator

    def _row_wise_adagrad_direction(
        self, gradient: torch.Tensor, moments: list[torch.Tensor], decay: torch.Tensor
    ) -> torch.Tensor:
        if self._decay_mode == "L2":
            gradient = gradient + decay
        (square_sums,) = moments
        square_sums.add_(gradient.square().mean(dim=1))
        direction = gradient / (square_sums.sqrt() + self._eps)[:, None]
        if self._decay_mode == "DECOUPLE":
            direction = direction + decay
        return direction
