"""A model type: Wide & Deep (Cheng et al., 2016)."""

import torch
from torch import nn

from recpatch.models import ModelConfig, ModelInputs, ModelSpec


class WideAndDeep(ModelConfig):
    hidden: int = 64

    # Each id's weight in the wide part is one more column of its table.
    extra_columns = 1

    def build(self, spec: ModelSpec) -> nn.Module:
        return WideAndDeepModule(spec, self.hidden)


class WideAndDeepModule(nn.Module):
    def __init__(self, spec: ModelSpec, hidden: int) -> None:
        super().__init__()
        self.tasks = spec.tasks
        width = sum(dim - 1 for dim in spec.embedding_dims.values()) + len(spec.numbers)
        self.deep = nn.Sequential(nn.Linear(width, hidden), nn.ReLU())
        self.heads = nn.ModuleList(nn.Linear(hidden, task.width) for task in spec.tasks.values())

    def forward(self, inputs: ModelInputs) -> dict[str, torch.Tensor]:
        embeddings = list(inputs.embeddings.values())
        wide = sum(embedding[:, -1:] for embedding in embeddings)
        deep = self.deep(torch.cat([*(e[:, :-1] for e in embeddings), inputs.numbers], dim=1))
        return {
            name: (task.shift + task.scale * (wide + head(deep))).reshape(-1, *task.shape)
            for (name, task), head in zip(self.tasks.items(), self.heads, strict=True)
        }
