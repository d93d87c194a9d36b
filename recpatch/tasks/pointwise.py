"""A task whose rows each have a label and get one output."""

import inspect
from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from recpatch.config.schema.root import Config
from recpatch.config.user_code import import_object
from recpatch.data.batch import Batch
from recpatch.errors import UserError
from recpatch.models.registry import checked_output
from recpatch.tasks.base import Task

Loss = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


class LabelledTask(Task):
    def __init__(self, config: Config, name: str) -> None:
        super().__init__(name)
        self.weight, self.own_loss = config.labelled_tasks[name].weight, import_loss(config, name)
        self._column = list(config.labelled_tasks).index(name)
        self._may_be_missing = config.labelled_tasks[name].missing == "skip"
        grouped = list(config.grouped_tasks)
        self._key_column = grouped.index(name) if name in grouped else None

    @abstractmethod
    def default_loss(self, outputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor: ...

    def forward(self, outputs: dict[str, Any], batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        found, labels = (
            checked_output(outputs, self.name, len(batch.labels)),
            batch.labels[:, self._column],
        )
        usable = labels.nan_to_num() if self._may_be_missing else labels
        losses = (self.own_loss or self.default_loss)(found, usable)
        # One for each row, since a mean taken on one rank would depend on the number of ranks.
        if getattr(losses, "shape", None) != labels.shape:
            given = f"shape {list(losses.shape)}" if torch.is_tensor(losses) else repr(losses)
            problem = f"must return one loss a row, [{len(labels)}], not {given}"
            raise UserError(f"tasks.{self.name}.loss {problem}")
        if self._may_be_missing:
            losses = losses.masked_fill(labels.isnan(), 0)
        if batch.sample_weights is not None:
            losses = losses * batch.sample_weights
        return self.weight * losses[: batch.real_rows].sum(), found.detach()[: batch.real_rows]

    def predict(self, outputs: dict[str, Any], batch: Batch, k: int) -> torch.Tensor:
        return checked_output(outputs, self.name, len(batch.labels))[: batch.real_rows, None]

    def account(self, tally: Any, found: torch.Tensor, batch: Batch) -> None:
        (rows,) = torch.where(~batch.labels[: batch.real_rows, self._column].isnan())
        keys = None if self._key_column is None else batch.groups[rows, self._key_column]
        tally.add(found[rows], batch.labels[rows, self._column], keys)


def import_loss(config: Config, task: str) -> Loss | None:
    key, reference = ("tasks", task, "loss"), config.labelled_tasks[task].loss
    if reference is None:
        return None
    loss = import_object(config, key, reference)
    if not callable(loss):
        raise config.error(key, f"{reference} is neither a function nor a class")
    try:
        options = {"reduction": "none"} if "reduction" in inspect.signature(loss).parameters else {}
    except ValueError:  # A built-in without a signature.
        options = {}
    return loss(**options) if isinstance(loss, type) else partial(loss, **options)
