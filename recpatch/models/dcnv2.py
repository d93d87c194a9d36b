"""DCN V2 (Wang et al., 2021): a cross network beside an MLP."""

import torch
from torch import nn

from recpatch.cpu_tuning.amd_linear import Linear
from recpatch.models.interface import ModelInputs, ModelSpec
from recpatch.models.layers import MLP, TaskOutputs, concatenate_features
from recpatch.models.weight_labels import (
    feature_labels,
    label_linear,
)


class DCNv2(nn.Module):
    def __init__(
        self,
        spec: ModelSpec,
        hidden: list[int],
        dropout: float,
        cross_layers: int,
        cross_rank: int | None,
        tensor_parallel: bool = False,
        batch_norm: bool = False,
    ) -> None:
        super().__init__()
        outputs = TaskOutputs(spec.tasks)
        width = sum(spec.embedding_dims.values()) + len(spec.numbers)
        self.cross = nn.ModuleList(_projection(width, cross_rank) for _ in range(cross_layers))
        group = spec.group if tensor_parallel else None
        self.deep = MLP(width, hidden, dropout, group, batch_norm=batch_norm)
        self.head = nn.Linear(width + self.deep.width, outputs.width)
        self.outputs = outputs

        features = feature_labels(spec)
        for projection in self.cross:
            layers = list(projection.children()) or [projection]
            label_linear(layers[0], features)
            label_linear(layers[-1], None if cross_rank else features, features)
        deep = [(MLP, label) for label in self.deep.label_inputs(features)]
        label_linear(self.head, [*features, *deep], outputs.labels)

    def forward(self, inputs: ModelInputs) -> dict[str, torch.Tensor]:
        crossed = features = concatenate_features(inputs)
        for projection in self.cross:
            crossed = features * projection(crossed) + crossed
        return self.outputs(self.head(torch.cat([crossed, self.deep(features)], dim=1)))


def _projection(width: int, rank: int | None) -> nn.Module:
    if rank is None:
        return Linear(width, width)
    return nn.Sequential(Linear(width, rank, bias=False), Linear(rank, width))
