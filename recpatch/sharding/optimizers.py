"""The dense optimizer, FBGEMM's fused one, and the schedule that both follow."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import WeightDecayMode
from torchrec.optim.optimizers import in_backward_optimizer_filter

from recpatch.config.schema.training import Schedule, TrainConfig
from recpatch.model_parallel.table_access import set_fused_params
from recpatch.models.table_specs import TableSpec
from recpatch.parallel import clip_grad_norm_

_DENSE = {
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "adagrad": torch.optim.Adagrad,
    "sgd": torch.optim.SGD,
}
_FUSED = {
    "adagrad": EmbOptimType.EXACT_ADAGRAD,
    "rowwise_adagrad": EmbOptimType.EXACT_ROWWISE_ADAGRAD,
    "adam": EmbOptimType.ADAM,
    "sgd": EmbOptimType.EXACT_SGD,
}


def attach_sparse_optimizer(train: TrainConfig, table: TableSpec, weight: torch.Tensor) -> None:
    config = train.sparse_optimizer
    # Row-wise Adagrad averages over the padding too. Scaling both of these takes it out again.
    scale = math.sqrt(table.width / table.padded_width) if config.type == "rowwise_adagrad" else 1
    params = {"optimizer": _FUSED[config.type], "learning_rate": config.lr * scale}
    params["eps"] = train.sparse_eps * scale
    if config.betas:
        params["beta1"], params["beta2"] = config.betas
    if config.weight_decay:
        params["weight_decay"] = config.weight_decay
        if config.type == "rowwise_adagrad":
            params["weight_decay_mode"] = WeightDecayMode.L2
    set_fused_params(weight, params)


def schedule_factor(schedule: Schedule, step: int, total_steps: int) -> float:
    """For the 0-based `step`. No step has a factor of 0."""
    if step < schedule.warmup_steps:
        return (step + 1) / schedule.warmup_steps
    done = (step - schedule.warmup_steps) / max(1, total_steps - schedule.warmup_steps)
    left = {"none": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return schedule.final_factor + (1 - schedule.final_factor) * left[schedule.decay]


class Optimizers:
    """The pipeline calls `zero_grad` before each forward pass and `step` after each backward."""

    def __init__(self, config: TrainConfig, model: Any, total_steps: int) -> None:
        self._config, self._total_steps, self.steps = config, total_steps, 0
        self._model = model
        parameters = [p for _, p in in_backward_optimizer_filter(model.named_parameters())]
        options = config.dense_optimizer.model_dump(exclude={"type"}, exclude_none=True)
        # One pass over each tensor, where torch's default on a CPU takes several.
        is_plain = all(p.is_cpu and p.is_floating_point() for p in parameters)
        options |= {"fused": True} if is_plain and "adam" in config.dense_optimizer.type else {}
        # As a group, since a model of the user's may have no dense parameters at all.
        self.dense = _DENSE[config.dense_optimizer.type]([{"params": parameters}], **options)
        self.sparse = model.fused_optimizer
        groups = [*self.dense.param_groups, *self.sparse.param_groups]
        self._full_rates = [(group, group["lr"]) for group in groups]

    @property
    def learning_rate(self) -> float:
        return self.dense.param_groups[0]["lr"]

    @contextmanager
    def keeping_options(self) -> Iterator[None]:
        """The config's options hold, whatever a checkpoint says."""
        (group,) = self.dense.param_groups
        options = dict(group)
        yield
        group.update(options)

    def zero_grad(self) -> None:
        factor = schedule_factor(self._config.schedule, self.steps, self._total_steps)
        for group, rate in self._full_rates:
            group["lr"] = rate * factor
        # This hands the rate to the kernels, which update during the backward pass.
        self.sparse.zero_grad()
        self.dense.zero_grad()

    def step(self) -> None:
        if self._config.clip_grad_norm:
            clip_grad_norm_(self._model, self._config.clip_grad_norm)
        self.dense.step()
        self.steps += 1
