"""What a task offers the trainer."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import nn

from recpatch.data.batch import Batch
from recpatch.distributed.groups import Group

Metrics = dict[str, float | None]


class Metric(ABC):
    """One rank's running account of an evaluation."""

    @abstractmethod
    def merge(self, group: Group) -> Metrics:
        """Collective: the metrics over all ranks' rows. One that is undefined is None."""

    def calibration(self, group: Group) -> list[dict[str, float]]:
        """Collective: for groups of rows by score, their `rows`, `predicted` and `actual` rate."""
        return []


class Task(nn.Module, ABC):
    """A module, so that a loss of the user's is trained, moved and saved with the model."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    @abstractmethod
    def forward(self, outputs: dict[str, Any], batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """This rank's sum of losses, and something of each real row for `account`.

        All ranks' sums over the global number of rows are the step's loss.
        """

    @abstractmethod
    def predict(self, outputs: dict[str, Any], batch: Batch, k: int) -> torch.Tensor:
        """Some columns for each real row."""

    @abstractmethod
    def new_tally(self) -> Metric: ...

    @abstractmethod
    def account(self, tally: Any, found: torch.Tensor, batch: Batch) -> None: ...
