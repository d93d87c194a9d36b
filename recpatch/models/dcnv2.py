"""DCN V2 (Wang et al., 2021): a cross network beside an MLP."""

import torch
from torch import nn

from recpatch.cpu_tuning.amd_linear import Linear
from recpatch.models import weight_labels
from recpatch.models.interface import ModelInputs, ModelSpec
from recpatch.models.layers import MLP, TaskOutputs, all_features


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
        features = weight_labels.feature_columns(spec)
        for projection in self.cross:
            layers = list(projection.children()) or [projection]
            weight_labels.label_linear(layers[0], features)
            weight_labels.label_linear(layers[-1], None if cross_rank else features, features)
        deep = [(MLP, column) for column in self.deep.label(features)]
        weight_labels.label_linear(
            self.head, [*features, *deep], weight_labels.task_rows(spec.tasks)
        )

    def forward(self, inputs: ModelInputs) -> dict[str, torch.Tensor]:
        crossed = features = all_features(inputs)
        for projection in self.cross:
            crossed = features * projection(crossed) + crossed
        return self.outputs(self.head(torch.cat([crossed, self.deep(features)], dim=1)))


def _projection(width: int, rank: int | None) -> nn.Module:
    if rank is None:
        return Linear(width, width)
    return nn.Sequential(Linear(width, rank, bias=False), Linear(rank, width))
