"""The loss wraps the model, so that the model knows nothing of labels or ranks."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from recpatch.config.schema.models import OwnModelConfig
from recpatch.config.schema.root import Config
from recpatch.data.batch import Batch
from recpatch.data.features.encoder import Encoder
from recpatch.distributed.rank_group import RankGroup
from recpatch.models.inputs import are_alike, make_inputs, side_by_side
from recpatch.models.interface import ModelInputs
from recpatch.models.registry import build_model, checked_output, describe_inputs
from recpatch.tasks.registry import build_task


@dataclass(frozen=True)
class StepResult:
    batch: Batch
    # A function, so that DDP does not search its tensors at every step.
    looked_up: Callable[[], dict[str, torch.Tensor]]
    # Both cover this rank's real rows.
    loss_sum: torch.Tensor
    outputs: dict[str, torch.Tensor]
    # In place of those two, while the objective is `predicting`.
    predictions: Any = None


class Objective(nn.Module):
    def __init__(self, config: Config, encoder: Encoder, team: RankGroup) -> None:
        super().__init__()
        self.spec, self._in_bf16 = (
            describe_inputs(config, encoder, team),
            config.train.precision == "bf16",
        )
        # The `k` of `predict`, to have `forward` predict.
        self.predicting: int | None = None
        self._is_own = isinstance(config.model, OwnModelConfig)
        self.model = build_model(config, self.spec)
        self.tasks: Any = nn.ModuleList(
            build_task(config, name, encoder, team) for name in config.tasks
        )

    def forward(self, pending: list[Any], batch: Batch) -> tuple[torch.Tensor, StepResult]:
        looked_up = self._by_feature([lookup.wait() for lookup in pending])
        inputs = make_inputs(self.spec, batch, looked_up)
        if self.predicting is not None:
            nothing = batch.numbers.new_zeros(())
            return nothing, StepResult(
                batch, dict, nothing, {}, self.predict(inputs, batch, self.predicting)
            )
        loss_sum, outputs = self.score(inputs, batch)
        # TorchRec and DDP average gradients over the ranks, which this factor undoes.
        loss = loss_sum * (self.spec.group.size / batch.global_rows)
        return loss, StepResult(batch, lambda: looked_up, loss_sum.detach(), outputs)

    def _apply_model(self, inputs: ModelInputs) -> Any:
        # A user's code may take a dict of another class for a single value, as torch's trees do.
        plain = replace(inputs, embeddings=dict(inputs.embeddings)) if self._is_own else inputs
        return self.model(plain)

    def _by_feature(self, collections: list[Any]) -> dict[str, torch.Tensor]:
        if len(collections) == 1 and are_alike(self.spec):
            return side_by_side(self.spec, collections[0].keys(), collections[0].values())
        looked_up: dict[str, torch.Tensor] = {}
        for found in collections:
            is_jagged = isinstance(found, dict)
            looked_up |= (
                {k: jt.values() for k, jt in found.items()} if is_jagged else found.to_dict()
            )
        return looked_up

    def predict(self, inputs: ModelInputs, batch: Batch, k: int) -> torch.Tensor:
        """[real rows, tasks], or for retrieval the best `k` scores and then their items' rows."""
        outputs = self._apply_model(inputs)
        return torch.cat([task.predict(outputs, batch, k).double() for task in self.tasks], dim=1)

    def score(
        self, inputs: ModelInputs, batch: Batch
    ) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        with torch.autocast(batch.numbers.device.type, torch.bfloat16, enabled=self._in_bf16):
            outputs = self._apply_model(inputs)
        losses, found = zip(*(task(outputs, batch) for task in self.tasks), strict=True)
        if "loss" in outputs:
            losses += (
                checked_output(outputs, "loss", len(batch.numbers))[: batch.real_rows].sum(),
            )
        return torch.stack(losses).sum(), {
            t.name: part for t, part in zip(self.tasks, found, strict=True)
        }
