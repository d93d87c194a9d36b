"""A model and a loss of your own. Train them with configs/demo_own_model.yaml."""

import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits

from recpatch.models import ModelInputs, ModelSpec


class GatedSum(nn.Module):
    """Adds up the features' vectors, each scaled by a gate that looks at all of them."""

    def __init__(self, spec: ModelSpec, hidden: int = 64) -> None:
        super().__init__()
        dims = list(spec.embedding_dims.values())
        self.gates = nn.Linear(sum(dims), len(dims))
        self.body = nn.Sequential(nn.Linear(dims[0] + len(spec.numbers), hidden), nn.ReLU())
        self.heads = nn.ModuleDict({task: nn.Linear(hidden, 1) for task in spec.tasks})

    def forward(self, inputs: ModelInputs) -> dict[str, torch.Tensor]:
        vectors = torch.stack(list(inputs.embeddings.values()), dim=1)
        gates = self.gates(vectors.flatten(1)).sigmoid()
        summed = (gates[:, :, None] * vectors).sum(dim=1)
        hidden = self.body(torch.cat([summed, inputs.numbers], dim=1))
        return {task: head(hidden) for task, head in self.heads.items()}


def focal_loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """One loss for each row. The trainer takes the mean over all ranks."""
    losses = binary_cross_entropy_with_logits(logits, labels, reduction="none")
    return losses * (1 - torch.exp(-losses)) ** 2
