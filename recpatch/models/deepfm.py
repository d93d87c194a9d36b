"""DeepFM (Guo et al., 2017): a linear model, a factorisation machine and an MLP, added up."""

import torch
from torch import nn

from recpatch.models import axes
from recpatch.models.contract import ModelInputs, ModelSpec
from recpatch.models.layers import MLP, Stacked, TaskOutputs


class DeepFM(nn.Module):
    # An id's linear weight is the last column of its row, so one lookup serves all three parts.
    extra_columns = 1

    def __init__(
        self, spec: ModelSpec, hidden: list[int], dropout: float, tensor_parallel: bool = False
    ) -> None:
        super().__init__()
        self.stacked = Stacked(spec)
        deep_inputs = (self.stacked.width - 1) * len(spec.embedding_dims) + len(spec.numbers)
        tasks = len(spec.tasks)
        self.deep = MLP(deep_inputs, hidden, dropout, spec.group if tensor_parallel else None)
        self.head = nn.Linear(self.deep.width, tasks)
        self.number_weights = nn.Parameter(torch.zeros(len(spec.numbers), tasks))
        # Tasks share the shallow score, and may disagree on its size or its sign.
        self.shallow_scale = nn.Parameter(torch.ones(tasks)) if tasks > 1 else None
        self.outputs = TaskOutputs(spec.tasks)
        numbers, rows = axes.number_columns(spec), axes.task_rows(spec.tasks)
        vectors = [c for n in spec.embedding_dims for c in axes.columns(n, self.stacked.width - 1)]
        axes.label_linear(self.head, self.deep.label(vectors + numbers), rows)
        axes.label(self, number_weights={0: numbers, 1: rows}, shallow_scale={0: rows})

    def forward(self, inputs: ModelInputs) -> dict[str, torch.Tensor]:
        rows = self.stacked(inputs.embeddings)
        vectors, linear = rows.split([rows.shape[2] - 1, 1], dim=2)
        pairs = (vectors.sum(dim=1).square() - vectors.square().sum(dim=1)).sum(dim=1, keepdim=True)
        shallow = linear.sum(dim=1) + pairs / 2
        if self.shallow_scale is not None:
            shallow = shallow * self.shallow_scale
        deep = self.head(self.deep(torch.cat([vectors.flatten(1), inputs.numbers], dim=1)))
        return self.outputs(shallow + inputs.numbers @ self.number_weights + deep)
