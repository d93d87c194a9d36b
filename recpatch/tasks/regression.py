"""A number. The model's output is the prediction, in the label's own units."""

import math

import torch

from recpatch.config.schema.root import Config
from recpatch.distributed.collectives import sum_over_ranks
from recpatch.distributed.groups import Group
from recpatch.tasks.base import Metric, Metrics
from recpatch.tasks.pointwise import LabelledTask


class RegressionTask(LabelledTask):
    def __init__(self, config: Config, name: str, label_std: float) -> None:
        super().__init__(config, name)
        self._label_std = label_std

    def default_loss(self, outputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        # In units of the label's spread, so that one learning rate suits cents and millions.
        return ((outputs - labels) / self._label_std).square()

    def new_tally(self) -> Metric:
        return RegressionMetrics()


class RegressionMetrics(Metric):
    def __init__(self) -> None:
        self._sums = torch.zeros(3, dtype=torch.float64)

    def add(self, outputs: torch.Tensor, labels: torch.Tensor, keys: torch.Tensor | None) -> None:
        errors = (outputs.double() - labels.double()).abs().cpu()
        self._sums += torch.stack(
            [errors.new_tensor(len(errors)), errors.square().sum(), errors.sum()]
        )

    def merge(self, group: Group) -> Metrics:
        rows, squared, absolute = sum_over_ranks(self._sums, group).tolist()
        if not rows:
            return {"rmse": None, "mae": None}
        return {"rmse": math.sqrt(squared / rows), "mae": absolute / rows}
