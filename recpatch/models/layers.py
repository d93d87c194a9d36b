"""Parts that the models share."""

import math
from itertools import pairwise

import torch
from torch import nn

from recpatch.models.contract import TaskSpec


class MLP(nn.Sequential):
    def __init__(self, inputs: int, hidden: list[int], dropout: float = 0.0) -> None:
        super().__init__()
        self.width = [inputs, *hidden][-1]
        for fan_in, fan_out in pairwise([inputs, *hidden]):
            self.extend([nn.Linear(fan_in, fan_out), nn.ReLU(), nn.Dropout(dropout)])


class TaskOutputs(nn.Module):
    """Shifts and scales [rows, tasks] so that zeros predict the training labels' mean."""

    def __init__(self, tasks: dict[str, TaskSpec]) -> None:
        super().__init__()
        self.names = list(tasks)
        shifts, scales = zip(*map(_shift_and_scale, tasks.values()), strict=True)
        self.shift, self.scale = nn.Buffer(torch.tensor(shifts)), nn.Buffer(torch.tensor(scales))

    def forward(self, scores: torch.Tensor) -> dict[str, torch.Tensor]:
        outputs = self.shift + self.scale * scores.float()
        return dict(zip(self.names, outputs.unbind(dim=1), strict=True))


def _shift_and_scale(task: TaskSpec) -> tuple[float, float]:
    if task.type != "binary":
        return task.mean, task.std
    rate = min(max(task.mean, 1e-6), 1 - 1e-6)
    return math.log(rate / (1 - rate)), 1.0
