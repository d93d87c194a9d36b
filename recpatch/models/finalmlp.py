"""FinalMLP (Mao et al., 2023): two MLPs over differently gated features, joined bilinearly."""

import torch
from torch import nn

from recpatch.errors import UserError, suggest
from recpatch.models.interface import ModelInputs, ModelSpec
from recpatch.models.layers import MLP, TaskOutputs, concatenate_features
from recpatch.models.weight_labels import feature_labels, label_linear, label_tensors

# Of the learned vector that a gate sees in place of features.
_CONTEXT_WIDTH = 8


class FinalMLP(nn.Module):
    def __init__(
        self,
        spec: ModelSpec,
        hidden: list[int],
        second_hidden: list[int],
        dropout: float,
        gate_hidden: list[int],
        gate_features: list[str],
        second_gate_features: list[str],
        heads: int,
        tensor_parallel: bool = False,
        batch_norm: bool = False,
    ) -> None:
        super().__init__()
        outputs = TaskOutputs(spec.tasks)
        features = feature_labels(spec)
        group = spec.group if tensor_parallel else None
        self.gates = nn.ModuleList(
            _FeatureGate(spec, names, gate_hidden)
            for names in (gate_features, second_gate_features)
        )
        first, second = (
            MLP(len(features), widths, dropout, group, batch_norm=batch_norm)
            for widths in (hidden, second_hidden)
        )
        self.streams = nn.ModuleList([first, second])
        self.head = nn.Linear(first.width + second.width, outputs.width)
        # Each head multiplies its part of the first stream with its part of the second.
        shape = heads, first.width // heads, outputs.width, second.width // heads
        self.bilinear = nn.Parameter(torch.randn(shape) / (first.width * second.width) ** 0.5)
        self.outputs = outputs

        labels = [
            (index, label)
            for index, stream in enumerate((first, second))
            for label in stream.label_inputs(features)
        ]
        label_linear(self.head, labels, outputs.labels)
        label_tensors(self, bilinear={2: outputs.labels})

    def forward(self, inputs: ModelInputs) -> dict[str, torch.Tensor]:
        features = concatenate_features(inputs)
        first, second = (
            stream(features * gate(inputs))
            for gate, stream in zip(self.gates, self.streams, strict=True)
        )
        heads = self.bilinear.shape[0]
        projected = torch.einsum("rhi,hioj->rhoj", first.unflatten(1, (heads, -1)), self.bilinear)
        products = (projected * second.unflatten(1, (heads, 1, -1))).sum(dim=(1, 3))
        return self.outputs(self.head(torch.cat([first, second], dim=1)) + products)


class _FeatureGate(nn.Module):
    """Weighs each input column from 0 to 2, by some features or else by a learned vector."""

    def __init__(self, spec: ModelSpec, names: list[str], hidden: list[int]) -> None:
        super().__init__()
        for name in names:
            if name not in spec.embedding_dims:
                hint = suggest(name, spec.embedding_dims)
                raise UserError(
                    f"model: a gate cannot see {name!r}, which has no embedding; {hint}"
                )
        self.names = [name for name in spec.embedding_dims if name in names]
        width = sum(spec.embedding_dims[name] for name in self.names) or _CONTEXT_WIDTH
        self.context = None if names else nn.Parameter(torch.zeros(1, width))
        self.body = MLP(width, hidden)
        self.weights = nn.Linear(self.body.width, len(feature_labels(spec)))
        seen = self.body.label_inputs(feature_labels(spec, self.names)) if names else None
        label_linear(self.weights, seen, feature_labels(spec))

    def forward(self, inputs: ModelInputs) -> torch.Tensor:
        context: torch.Tensor | None = self.context
        if context is None:
            context = torch.cat([inputs.embeddings[name] for name in self.names], dim=1)
        return 2 * self.weights(self.body(context)).sigmoid()
