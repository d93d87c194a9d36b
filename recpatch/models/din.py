"""DIN (Zhou et al., 2018): each sequence is summarised by what in it resembles the row's item."""

import torch
from torch import nn

from recpatch.models.interface import ModelInputs, ModelSpec, Sequence
from recpatch.models.layers import MLP, TaskOutputs
from recpatch.models.weight_labels import (
    feature_labels,
    label_linear,
    number_labels,
    vector_labels,
)


class DIN(nn.Module):
    def __init__(
        self,
        spec: ModelSpec,
        hidden: list[int],
        dropout: float,
        attention_hidden: list[int],
        tensor_parallel: bool = False,
        batch_norm: bool = False,
    ) -> None:
        super().__init__()
        outputs = TaskOutputs(spec.tasks)
        # For each sequence, the feature of the row's own item.
        self.candidates = {name: sequence.of for name, sequence in spec.sequences.items()}
        dims = [spec.embedding_dims[name] for name in self.candidates]
        self.attentions = nn.ModuleList(_Attention(dim, attention_hidden) for dim in dims)
        width = sum(spec.embedding_dims.values()) + sum(dims) + len(spec.numbers)
        group = spec.group if tensor_parallel else None
        self.deep = MLP(width, hidden, dropout, group, batch_norm=batch_norm)
        self.head = nn.Linear(self.deep.width, outputs.width)
        self.outputs = outputs

        labels = feature_labels(spec, set(spec.embedding_dims) - set(self.candidates))
        for name, dim in zip(self.candidates, dims, strict=True):
            labels += vector_labels(name, 2 * dim)
        labels += number_labels(spec)
        label_linear(self.head, self.deep.label_inputs(labels), outputs.labels)

    def forward(self, inputs: ModelInputs) -> dict[str, torch.Tensor]:
        parts = [
            vector for name, vector in inputs.embeddings.items() if name not in self.candidates
        ]
        for attention, (name, item) in zip(self.attentions, self.candidates.items(), strict=True):
            interest = attention(inputs.sequences[name], inputs.embeddings[item])
            parts += [interest, interest * inputs.embeddings[item]]
        return self.outputs(self.head(self.deep(torch.cat([*parts, inputs.numbers], dim=1))))


class _Attention(nn.Module):
    def __init__(self, dim: int, hidden: list[int]) -> None:
        super().__init__()
        self.body = MLP(4 * dim, hidden)
        # A softmax would cancel a bias, whose gradient would be rounding alone.
        self.score = nn.Linear(self.body.width, 1, bias=False)

    def forward(self, sequence: Sequence, candidate: torch.Tensor) -> torch.Tensor:
        history = sequence.values
        candidate = candidate[:, None].expand_as(history)
        pairs = torch.cat([history, candidate, history - candidate, history * candidate], dim=2)
        scores = self.score(self.body(pairs)).squeeze(2).float()
        # Not -inf, so that an empty sequence gives the mean of its zeros and not NaN.
        weights = scores.masked_fill(~sequence.mask, -1e9).softmax(dim=1)
        return (weights[:, :, None] * history).sum(dim=1)
