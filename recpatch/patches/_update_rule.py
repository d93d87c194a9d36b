"""FBGEMM's update rules in plain PyTorch."""

from typing import Any

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType

_SGD, _ADAM = EmbOptimType.EXACT_SGD, EmbOptimType.ADAM
_ADAGRAD, _ROWWISE_ADAGRAD = EmbOptimType.EXACT_ADAGRAD, EmbOptimType.EXACT_ROWWISE_ADAGRAD


class UpdateRule:
    """The rule that some `fused_params` ask for. The defaults are FBGEMM's."""

    def __init__(self, options: dict[str, Any]) -> None:
        self.kind = options.get("optimizer", _SGD)
        self.learning_rate = options.get("learning_rate", 0.01)
        self._eps, self._weight_decay = options.get("eps", 1e-8), options.get("weight_decay", 0.0)
        self._betas = options.get("beta1", 0.9), options.get("beta2", 0.999)
        mode = options.get("weight_decay_mode")
        self._decay_mode = "NONE" if mode is None else mode.name
        self.is_known = (
            self.kind in (_SGD, _ADAGRAD, _ROWWISE_ADAGRAD, _ADAM)
            and self._decay_mode in ("NONE", "L2", "DECOUPLE")
            and not (options.get("gradient_clipping") or options.get("max_norm"))
        )

    def new_moments(self, weight: torch.Tensor) -> list[torch.Tensor]:
        shape = weight.shape[:1] if self.kind == _ROWWISE_ADAGRAD else weight.shape
        count = {_SGD: 0, _ADAM: 2}.get(self.kind, 1)
        return [torch.zeros(shape, device=weight.device) for _ in range(count)]

    def direction(
        self, weight: torch.Tensor, gradient: torch.Tensor, moments: list[torch.Tensor], step: int
    ) -> torch.Tensor:
        """What to subtract, before the learning rate. Updates `moments`; steps count from 1."""
        if self.kind == _SGD:
            return gradient
        if self.kind == _ADAGRAD:
            return gradient / (moments[0].addcmul_(gradient, gradient).sqrt() + self._eps)
        # A fused kernel leaves the rows that were not in the batch alone.
        looked_up = gradient.ne(0).any(dim=1, keepdim=True)
        decay = self._weight_decay * weight * looked_up
        if self.kind == _ADAM:
            (mean, squares), (beta1, beta2) = moments, self._betas
            mean.lerp_(gradient, looked_up * (1 - beta1))
            squares.lerp_(gradient.square(), looked_up * (1 - beta2))
            spread = (squares / (1 - beta2**step)).sqrt() + self._eps
            return looked_up * mean / (1 - beta1**step) / spread + decay
        if self._decay_mode == "L2":
            gradient = gradient + decay
        squares = moments[0].add_(gradient.square().mean(dim=1))
        direction = gradient / (squares.sqrt() + self._eps)[:, None]
        return direction + decay if self._decay_mode == "DECOUPLE" else direction
