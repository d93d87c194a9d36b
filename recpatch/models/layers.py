"""Parts that the models share."""

import math
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from recpatch.cpu_tuning.amd_linear import Linear
from recpatch.distributed.rank_group import RankGroup
from recpatch.models.inputs import SideBySide
from recpatch.models.interface import ModelInputs, ModelSpec, TaskSpec
from recpatch.models.weight_labels import Labels, columns, label, label_linear, task_rows
from recpatch.parallel import ColumnParallelLinear, RowParallelLinear


class MLP(nn.Sequential):
    """With a `team`, its layers are split over the ranks in pairs: by output, and then by input."""

    def __init__(
        self,
        inputs: int,
        hidden: list[int],
        dropout: float = 0.0,
        team: RankGroup | None = None,
        linear: type[nn.Linear] = Linear,
    ) -> None:
        super().__init__()
        self.width = [inputs, *hidden][-1]
        split: dict[str, Any] = {"group": team, "per_rank_batch": True}
        for index, sizes in enumerate(pairwise([inputs, *hidden])):
            layer: nn.Module
            if team is None:
                layer = linear(*sizes)
            elif index % 2:
                layer = RowParallelLinear(*sizes, input_is_parallel=True, **split)
            else:
                layer = ColumnParallelLinear(
                    *sizes, gather_output=index == len(hidden) - 1, **split
                )
            self.extend([layer, nn.ReLU(), nn.Dropout(dropout)])

    def label(self, inputs: Labels) -> Labels:
        """Returns the labels of its outputs."""
        if not len(self):
            return inputs
        label_linear(self[0], inputs)
        return columns(MLP, self.width)

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        own_rows = values.shape[0]  # `len` would fix the batch size of an exported graph.
        for layer in self:
            values = (
                layer(values, own_rows) if isinstance(layer, RowParallelLinear) else layer(values)
            )
        return values


class Stacked(nn.Module):
    """The embeddings as [rows, features, width]. One of another width is projected to the usual."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        dims = list(spec.embedding_dims.values())
        self.width = dims[0] if len(set(dims)) == 1 else spec.usual_dim
        self.projections = nn.ModuleList(
            nn.Identity() if dim == self.width else nn.Linear(dim, self.width, bias=False)
            for dim in dims
        )
        for name, projection in zip(spec.embedding_dims, self.projections, strict=True):
            label_linear(projection, None, columns(name, self.width))

    def forward(self, embeddings: dict[str, torch.Tensor]) -> torch.Tensor:
        return self.padded(embeddings)[:, :, : self.width]

    def padded(self, embeddings: dict[str, torch.Tensor]) -> torch.Tensor:
        """With any columns of zeros that the tables have after the width."""
        if isinstance(embeddings, SideBySide) and embeddings.is_untouched():
            return embeddings.rows
        pairs = zip(self.projections, embeddings.values(), strict=True)
        return torch.stack([project(vectors).float() for project, vectors in pairs], dim=1)


def all_features(inputs: ModelInputs) -> torch.Tensor:
    """[rows, the embeddings' columns and then the numbers]"""
    embeddings = inputs.embeddings
    parts = list(embeddings.values())
    if isinstance(embeddings, SideBySide) and embeddings.is_untouched():
        parts = [embeddings.rows[:, :, : parts[0].shape[1]].flatten(1)]
    return torch.cat([*parts, inputs.numbers], dim=1)


class TaskOutputs(nn.Module):
    """Shifts and scales [rows, tasks] so that zeros predict the training labels' mean."""

    def __init__(self, tasks: dict[str, TaskSpec]) -> None:
        super().__init__()
        self.names = list(tasks)
        shifts, scales = zip(*map(_shift_and_scale, tasks.values()), strict=True)
        self.shift, self.scale = nn.Buffer(torch.tensor(shifts)), nn.Buffer(torch.tensor(scales))
        rows: dict[int, Labels] = {0: task_rows(tasks)}
        label(self, shift=rows, scale=rows)

    def forward(self, scores: torch.Tensor) -> dict[str, torch.Tensor]:
        outputs = self.shift + self.scale * scores.float()
        return dict(zip(self.names, outputs.unbind(dim=1), strict=True))


def _shift_and_scale(task: TaskSpec) -> tuple[float, float]:
    if task.type != "binary":
        return task.mean, task.std
    rate = min(max(task.mean, 1e-6), 1 - 1e-6)
    return math.log(rate / (1 - rate)), 1.0
