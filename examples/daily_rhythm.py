"""A model that reads exact times and raw ids and has a loss of its own, and a metric by user."""

from typing import ClassVar

import numpy as np
import torch
from torch import nn

from recpatch.models import ModelInputs, ModelSpec


class DailyRhythm(nn.Module):
    """An MLP that also sees the time of day, and has an offset for each of a few item groups."""

    raw_columns: ClassVar = {"timestamp": "time", "item": "id"}

    def __init__(self, spec: ModelSpec, item_groups: int = 7, penalty: float = 1e-3) -> None:
        super().__init__()
        self.penalty = penalty
        self.tasks = spec.tasks
        width = sum(spec.embedding_dims.values()) + len(spec.numbers) + 2
        self.body = nn.Sequential(nn.Linear(width, 32), nn.ReLU())
        self.offsets = nn.Embedding(item_groups, 32)
        self.heads = nn.ModuleList(nn.Linear(32, task.width) for task in spec.tasks.values())
        self.shifts = nn.Buffer(torch.tensor([s for t in spec.tasks.values() for s in t.shifts]))

    def forward(self, inputs: ModelInputs) -> dict[str, torch.Tensor]:
        # Only what is left of a time after taking the days off fits a float32.
        days = inputs.raw["timestamp"].nan_to_num() / 86_400
        angle = 2 * torch.pi * (days - days.floor()).float()[:, None]
        features = [*inputs.embeddings.values(), inputs.numbers, angle.sin(), angle.cos()]
        groups = inputs.raw["item"] % self.offsets.num_embeddings
        hidden = self.body(torch.cat(features, dim=1)) + self.offsets(groups)

        shifts = self.shifts.split([task.width for task in self.tasks.values()])
        outputs = {"loss": self.penalty * self.offsets.weight.square().sum()}
        for (name, task), head, shift in zip(self.tasks.items(), self.heads, shifts, strict=True):
            outputs[name] = (shift + task.scale * head(hidden)).reshape(-1, *task.shape)
        return outputs


def top_is_positive(labels: np.ndarray, predictions: np.ndarray) -> float | None:
    """Precision at 1 of one user's rows. A user without a positive is left out."""
    if not labels.any():
        return None
    return labels[predictions.argmax()]
