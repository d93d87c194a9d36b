"""DLRM (Naumov et al., 2019): an MLP over the dot products of all pairs of features."""

from itertools import combinations

import torch
from torch import nn

from recpatch.errors import UserError
from recpatch.models.interface import ModelInputs, ModelSpec
from recpatch.models.layers import MLP, StackEmbeddings, TaskOutputs
from recpatch.models.weight_labels import (
    label_linear,
    number_labels,
)


class DLRM(nn.Module):
    def __init__(
        self,
        spec: ModelSpec,
        hidden: list[int],
        dropout: float,
        bottom_hidden: list[int],
        tensor_parallel: bool = False,
        batch_norm: bool = False,
    ) -> None:
        super().__init__()
        outputs = TaskOutputs(spec.tasks)
        self.stacked = StackEmbeddings(spec)
        dim = self.stacked.width
        group = spec.group if tensor_parallel else None
        self.bottom = (
            MLP(len(spec.numbers), [*bottom_hidden, dim], group=group) if spec.numbers else None
        )
        # The numbers are embedded as one more vector, which the top MLP also gets as it is.
        names = [None, *spec.embedding_dims] if spec.numbers else list(spec.embedding_dims)
        dense_width = dim if spec.numbers else 0
        vectors = len(names)
        if vectors < 2:
            raise UserError("dlrm works on pairs of features, so it needs at least two")
        first, second = torch.triu_indices(vectors, vectors, offset=1)
        self.pairs = nn.Buffer(first * vectors + second, persistent=False)
        self.top = MLP(len(self.pairs) + dense_width, hidden, dropout, group, batch_norm=batch_norm)
        self.head = nn.Linear(self.top.width, outputs.width)
        self.outputs = outputs

        dense = self.bottom.label_inputs(number_labels(spec)) if self.bottom else []
        pairs = map(frozenset, combinations(names, 2))
        label_linear(self.head, self.top.label_inputs([*dense, *pairs]), outputs.labels)

    def forward(self, inputs: ModelInputs) -> dict[str, torch.Tensor]:
        dense = [] if self.bottom is None else [self.bottom(inputs.numbers).float()]
        vectors = torch.cat(
            [*(part[:, None] for part in dense), self.stacked(inputs.embeddings)], dim=1
        )
        dots = torch.bmm(vectors, vectors.transpose(1, 2)).flatten(1).index_select(1, self.pairs)
        return self.outputs(self.head(self.top(torch.cat([*dense, dots], dim=1))))
