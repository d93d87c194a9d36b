"""What a task offers the trainer."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from recpatch.config.imports import import_object
from recpatch.config.schema import Config
from recpatch.distributed.groups import Group
from recpatch.errors import UserError

Loss = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
Metrics = dict[str, float | None]


class Tally(ABC):
    """One rank's running account of an evaluation."""

    @abstractmethod
    def add(self, outputs: torch.Tensor, labels: torch.Tensor, keys: torch.Tensor | None) -> None:
        """`keys` group the rows, for a task that has `group_by`."""

    @abstractmethod
    def merge(self, group: Group) -> Metrics:
        """Collective: the metrics over all ranks' rows. One that is undefined is None."""


class Task(nn.Module, ABC):
    """A module, so that a loss of the user's is trained, moved and saved with the model."""

    def __init__(self, config: Config, name: str) -> None:
        super().__init__()
        self.name, self.weight = name, config.tasks[name].weight
        self.own_loss = import_loss(config, name)

    @abstractmethod
    def default_loss(self, outputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor: ...

    @abstractmethod
    def new_tally(self) -> Tally: ...

    def losses(self, outputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """One for each row. A mean taken on one rank would depend on the number of ranks."""
        losses = (self.own_loss or self.default_loss)(outputs, labels)
        if getattr(losses, "shape", None) != labels.shape:
            found = f"shape {list(losses.shape)}" if torch.is_tensor(losses) else repr(losses)
            raise UserError(
                f"tasks.{self.name}.loss must return one loss a row, [{len(labels)}], not {found}"
            )
        return losses


def import_loss(config: Config, task: str) -> Loss | None:
    key, reference = ("tasks", task, "loss"), config.tasks[task].loss
    if reference is None:
        return None
    loss = import_object(config, key, reference)
    if not callable(loss):
        raise config.mistake(key, f"{reference} is neither a function nor a class")
    try:
        options = {"reduction": "none"} if "reduction" in inspect.signature(loss).parameters else {}
    except ValueError:  # A built-in without a signature.
        options = {}
    return loss(**options) if isinstance(loss, type) else partial(loss, **options)
