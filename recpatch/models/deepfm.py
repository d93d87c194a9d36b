"""DeepFM (Guo et al., 2017): a linear model, a factorisation machine and an MLP, added up."""

from typing import Any

import torch
from torch import nn
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad

from recpatch.models.interface import ModelInputs, ModelSpec
from recpatch.models.layers import MLP, StackEmbeddings, TaskOutputs
from recpatch.models.weight_labels import label_linear, label_tensors, number_labels, vector_labels


class DeepFM(nn.Module):
    """The last column of each embedding is that id's weight in the linear model."""

    def __init__(
        self,
        spec: ModelSpec,
        hidden: list[int],
        dropout: float,
        tensor_parallel: bool = False,
        batch_norm: bool = False,
    ) -> None:
        super().__init__()
        outputs = TaskOutputs(spec.tasks)
        self.stacked = StackEmbeddings(spec)
        self.dim = self.stacked.width - 1
        deep_width = self.dim * len(spec.embedding_dims) + len(spec.numbers)
        group = spec.group if tensor_parallel else None
        self.deep = MLP(deep_width, hidden, dropout, group, batch_norm=batch_norm)
        self.head = nn.Linear(self.deep.width, outputs.width)
        self.number_weights = nn.Parameter(torch.zeros(len(spec.numbers), outputs.width))
        # All outputs share the shallow score, and may disagree on its size or its sign.
        self.shallow_scale = nn.Parameter(torch.ones(outputs.width)) if outputs.width > 1 else None
        self.outputs = outputs

        vectors = [label for name in spec.embedding_dims for label in vector_labels(name, self.dim)]
        numbers = number_labels(spec)
        label_linear(self.head, self.deep.label_inputs(vectors + numbers), outputs.labels)
        label_tensors(
            self, number_weights={0: numbers, 1: outputs.labels}, shallow_scale={0: outputs.labels}
        )

    def forward(self, inputs: ModelInputs) -> dict[str, torch.Tensor]:
        embeddings = self.stacked.with_padding(inputs.embeddings)
        fuses_by_hand = torch.is_grad_enabled() and not torch.compiler.is_compiling()
        interact = _Interaction.apply if fuses_by_hand else _interact
        deep_input, shallow, _ = interact(embeddings, inputs.numbers, self.dim)
        if self.shallow_scale is not None:
            shallow = shallow * self.shallow_scale
        deep = self.head(self.deep(deep_input))
        return self.outputs(shallow + inputs.numbers @ self.number_weights + deep)


def _interact(
    embeddings: torch.Tensor, numbers: torch.Tensor, dim: int
) -> tuple[torch.Tensor, ...]:
    """Return the MLP's input, the linear plus the pairwise score, and the sum of the vectors."""
    vectors = embeddings[:, :, :dim].flatten(1)
    sums = embeddings.sum(dim=1)
    squares = torch.linalg.vector_norm(vectors, dim=1).square()
    shallow = sums[:, dim] + (sums[:, :dim].square().sum(dim=1) - squares) / 2
    return torch.cat([vectors, numbers], dim=1), shallow[:, None], sums[:, :dim]


class _Interaction(torch.autograd.Function):
    """`_interact` with a fused gradient. Autograd would allocate one large tensor for each term."""

    @staticmethod
    def forward(ctx: Any, embeddings: torch.Tensor, numbers: torch.Tensor, dim: int) -> Any:
        deep_input, shallow, sums = _interact(embeddings, numbers, dim)
        ctx.mark_non_differentiable(sums)
        ctx.save_for_backward(embeddings, sums)
        return deep_input, shallow, sums

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_deep: torch.Tensor, grad_shallow: torch.Tensor, _: Any) -> Any:
        embeddings, sums = ctx.saved_tensors
        _, features, width = embeddings.shape
        dim = sums.shape[1]
        # A vector's gradient is the sum of all vectors less itself; a linear weight's is 1.
        common = pad(torch.cat([sums * grad_shallow, grad_shallow], dim=1), (0, width - dim - 1))
        self_factor = pad(grad_shallow.expand(-1, dim), (0, width - dim))
        gradient = torch.addcmul(common[:, None], embeddings, self_factor[:, None], value=-1)
        gradient[:, :, :dim] += grad_deep[:, : features * dim].unflatten(1, (features, dim))
        return gradient, grad_deep[:, features * dim :], None
