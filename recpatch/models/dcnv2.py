"""DCN V2 (Wang et al., 2021): a cross network beside an MLP."""

import torch
from torch import nn

from recpatch.models import axes
from recpatch.models.contract import ModelInputs, ModelSpec
from recpatch.models.layers import MLP, TaskOutputs, all_features
from recpatch.models.linear import Linear


class DCNv2(nn.Module):
    def __init__(
        self,
        spec: ModelSpec,
        hidden: list[int],
        dropout: float,
        cross_layers: int,
        cross_rank: int | None,
        tensor_parallel: bool = False,
    ) -> None:
        super().__init__()
        width = sum(spec.embedding_dims.values()) + len(spec.numbers)
        self.cross = nn.ModuleList(_projection(width, cross_rank) for _ in range(cross_layers))
        self.deep = MLP(width, hidden, dropout, spec.group if tensor_parallel else None)
        self.head = nn.Linear(width + self.deep.width, len(spec.tasks))
        self.outputs = TaskOutputs(spec.tasks)
        features = axes.feature_columns(spec)
        for projection in self.cross:
            layers = list(projection.children()) or [projection]
            axes.label_linear(layers[0], features)
            axes.label_linear(layers[-1], None if cross_rank else features, features)
        deep = [(MLP, column) for column in self.deep.label(features)]
        axes.label_linear(self.head, [*features, *deep], axes.task_rows(spec.tasks))

    def forward(self, inputs: ModelInputs) -> dict[str, torch.Tensor]:
        crossed = features = all_features(inputs)
        for projection in self.cross:
            crossed = features * projection(crossed) + crossed
        return self.outputs(self.head(torch.cat([crossed, self.deep(features)], dim=1)))


def _projection(width: int, rank: int | None) -> nn.Module:
    if rank is None:
        return Linear(width, width)
    return nn.Sequential(Linear(width, rank, bias=False), Linear(rank, width))
