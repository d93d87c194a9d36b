"""DLRM (Naumov et al., 2019): an MLP over the dot products of all pairs of features."""

from itertools import combinations

import torch
from torch import nn

from recpatch.errors import UserError
from recpatch.models import weight_labels
from recpatch.models.interface import ModelInputs, ModelSpec
from recpatch.models.layers import MLP, Stacked, TaskOutputs


class DLRM(nn.Module):
    def __init__(
        self,
        spec: ModelSpec,
        hidden: list[int],
        dropout: float,
        bottom_hidden: list[int],
        tensor_parallel: bool = False,
    ) -> None:
        super().__init__()
        self.stacked = Stacked(spec)
        dim = self.stacked.width
        team = spec.group if tensor_parallel else None
        self.bottom = (
            MLP(len(spec.numbers), [*bottom_hidden, dim], team=team) if spec.numbers else None
        )
        vectors = len(spec.embedding_dims) + bool(spec.numbers)
        if vectors < 2:
            raise UserError("dlrm works on pairs of features, so it needs at least two")
        first, second = torch.triu_indices(vectors, vectors, offset=1)
        self.pairs = nn.Buffer(first * vectors + second, persistent=False)
        self.top = MLP(len(self.pairs) + dim * bool(spec.numbers), hidden, dropout, team)
        self.head = nn.Linear(self.top.width, len(spec.tasks))
        self.outputs = TaskOutputs(spec.tasks)
        dense = self.bottom.label(weight_labels.number_columns(spec)) if self.bottom else []
        pairs = map(frozenset, combinations([None] * bool(dense) + list(spec.embedding_dims), 2))
        weight_labels.label_linear(
            self.head, self.top.label([*dense, *pairs]), weight_labels.task_rows(spec.tasks)
        )

    def forward(self, inputs: ModelInputs) -> dict[str, torch.Tensor]:
        dense = [] if self.bottom is None else [self.bottom(inputs.numbers).float()]
        vectors = torch.cat(
            [*(part[:, None] for part in dense), self.stacked(inputs.embeddings)], dim=1
        )
        dots = torch.bmm(vectors, vectors.transpose(1, 2)).flatten(1).index_select(1, self.pairs)
        return self.outputs(self.head(self.top(torch.cat([*dense, dots], dim=1))))
