"""A user's metric: any function of all rows, or of each group's rows.

The ranks exchange rows until each call has all of its own, in the order of the data. So the
function knows nothing of ranks, and need not be a sum.
"""

import math
from collections.abc import Callable, Iterator
from numbers import Real
from typing import Any

import numpy as np
import torch

from recpatch.config.root import Config
from recpatch.config.user_code import import_object
from recpatch.data.batch import NO_ID
from recpatch.distributed.collectives import send_rows, sum_over_ranks
from recpatch.distributed.failures import sync_errors
from recpatch.distributed.groups import Group, global_rank, group_size
from recpatch.errors import UserError
from recpatch.tasks.metrics import Metric, MetricValues, PointwiseMetric

MetricFunction = Callable[[np.ndarray, np.ndarray], Any]


class OwnMetric:
    """The mean of a function's values over the groups. Without groups, all rows are one."""

    def __init__(self, config_key: str, function: MetricFunction) -> None:
        self._config_key = config_key
        self._function = function
        self._labels: list[torch.Tensor] = []
        self._predictions: list[torch.Tensor] = []
        # For each row its group, and then what puts it in order: its batch, rank and position.
        self._sort_keys: list[torch.Tensor] = []

    def update(
        self, predictions: torch.Tensor, labels: torch.Tensor, groups: torch.Tensor | None
    ) -> None:
        """Add this rank's rows of the next batch, even if there are none."""
        keys = torch.zeros(len(labels), 4, dtype=torch.int64)
        if groups is not None:
            keys[:, 0] = groups.cpu()
        keys[:, 1] = len(self._sort_keys)
        keys[:, 2] = global_rank()
        keys[:, 3] = torch.arange(len(labels))
        has_group = keys[:, 0] != NO_ID
        self._sort_keys.append(keys[has_group])
        self._labels.append(labels.cpu()[has_group])
        self._predictions.append(predictions.cpu()[has_group])

    def compute(self, group: Group) -> float | None:
        """Every rank must call this."""
        keys = torch.cat(self._sort_keys)
        owners = keys[:, 0] % 1_000_003 % group_size(group)
        labels = send_rows(torch.cat(self._labels), owners, group).numpy()
        predictions = send_rows(torch.cat(self._predictions), owners, group).numpy()
        keys = send_rows(keys, owners, group)
        with sync_errors(group):
            values = [self._call(labels[rows], predictions[rows]) for rows in _groups(keys.numpy())]
        defined = [value for value in values if math.isfinite(value)]
        local = torch.tensor([math.fsum(defined), len(defined)], dtype=torch.float64)
        total, count = sum_over_ranks(local, group).tolist()
        return total / count if count else None

    def _call(self, labels: np.ndarray, predictions: np.ndarray) -> float:
        try:
            value = self._function(labels, predictions)
        except Exception as error:
            error.add_note(
                f"{self._config_key} was given labels of shape {list(labels.shape)} and "
                f"predictions of shape {list(predictions.shape)}. For a binary or a multiclass "
                "task, those are probabilities and not labels."
            )
            raise
        if value is None:
            return math.nan
        if isinstance(value, np.generic | np.ndarray | torch.Tensor) and value.ndim == 0:
            value = value.item()
        if not isinstance(value, Real):
            actual = f"shape {list(value.shape)}" if hasattr(value, "shape") else f"{value!r:.60}"
            raise UserError(f"{self._config_key} must return one number or None, not {actual}")
        return float(value)


class TaskMetrics(Metric):
    """The metrics of a pointwise task's type, followed by those that the config adds."""

    def __init__(self, task: str, of_type: PointwiseMetric, own: dict[str, MetricFunction]) -> None:
        self._key = f"tasks.{task}.metrics"
        self.of_type = of_type
        self.own = {name: OwnMetric(f"{self._key}.{name}", own[name]) for name in own}

    def compute(self, group: Group) -> MetricValues:
        values = self.of_type.compute(group)
        for name, metric in self.own.items():
            if name in values:
                raise UserError(f"{self._key}.{name}: the task has a metric of this name already")
            values[name] = metric.compute(group)
        return values

    def calibration_curve(self, group: Group) -> list[dict[str, float]]:
        return self.of_type.calibration_curve(group)


def import_metrics(config: Config, task: str) -> dict[str, MetricFunction]:
    """Return the function of each of a task's `metrics`."""
    functions = {}
    for name, options in (config.pointwise_tasks[task].metrics or {}).items():
        key = "tasks", task, "metrics", name, "function"
        try:
            function = import_object(options.function)
        except UserError as error:
            raise config.error(key, str(error)) from None
        if isinstance(function, type) or not callable(function):
            raise config.error(key, f"{options.function} is not a function")
        functions[name] = function
    return functions


def _groups(sort_keys: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the numbers of each group's rows, in order."""
    if len(sort_keys):
        order = np.lexsort(sort_keys.T[::-1])
        groups = sort_keys[order, 0]
        yield from np.split(order, np.flatnonzero(groups[1:] != groups[:-1]) + 1)
