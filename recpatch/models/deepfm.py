"""DeepFM (Guo et al., 2017): a linear model, a factorisation machine and an MLP, added up."""

from typing import Any

import torch
from torch import nn
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad

from recpatch.models import weight_labels
from recpatch.models.interface import ModelInputs, ModelSpec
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
        numbers, rows = weight_labels.number_columns(spec), weight_labels.task_rows(spec.tasks)
        vectors = [
            c for n in spec.embedding_dims for c in weight_labels.columns(n, self.stacked.width - 1)
        ]
        weight_labels.label_linear(self.head, self.deep.label(vectors + numbers), rows)
        weight_labels.label(self, number_weights={0: numbers, 1: rows}, shallow_scale={0: rows})

    def forward(self, inputs: ModelInputs) -> dict[str, torch.Tensor]:
        rows, dim = self.stacked.padded(inputs.embeddings), self.stacked.width - 1
        interact = _Interaction.apply if torch.is_grad_enabled() else _interact
        flat, shallow, _ = interact(rows, inputs.numbers, dim)
        if self.shallow_scale is not None:
            shallow = shallow * self.shallow_scale
        deep = self.head(self.deep(flat))
        return self.outputs(shallow + inputs.numbers @ self.number_weights + deep)


def _interact(rows: torch.Tensor, numbers: torch.Tensor, dim: int) -> tuple[torch.Tensor, ...]:
    """The MLP's input, the linear and the pairs' score together, and the sum of the vectors."""
    vectors, sums = rows[:, :, :dim].flatten(1), rows.sum(dim=1)
    squares = torch.linalg.vector_norm(vectors, dim=1).square()
    shallow = sums[:, dim] + (sums[:, :dim].square().sum(dim=1) - squares) / 2
    return torch.cat([vectors, numbers], dim=1), shallow[:, None], sums[:, :dim]


class _Interaction(torch.autograd.Function):
    """Autograd would make a tensor as large as the rows for each term of their gradient."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, numbers: torch.Tensor, dim: int) -> Any:
        flat, shallow, sums = _interact(rows, numbers, dim)
        ctx.mark_non_differentiable(sums)
        ctx.save_for_backward(rows, sums)
        return flat, shallow, sums

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_flat: torch.Tensor, of_shallow: torch.Tensor, _: Any) -> Any:
        rows, sums = ctx.saved_tensors
        (_, features, width), dim = rows.shape, sums.shape[1]
        shared = pad(torch.cat([sums * of_shallow, of_shallow], dim=1), (0, width - dim - 1))
        # A vector's gradient is the sum of the others. The later columns have no such term.
        own = pad(of_shallow.expand(-1, dim), (0, width - dim))
        gradient = torch.addcmul(shared[:, None], rows, own[:, None], value=-1)
        gradient[:, :, :dim] += of_flat[:, : features * dim].unflatten(1, (features, dim))
        return gradient, of_flat[:, features * dim :], None
