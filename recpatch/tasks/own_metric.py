"""A user's metric: any function of all rows, or of each group's rows.

The ranks exchange rows until each call has all of its own, in the order of the data. So the
function knows nothing of ranks, and need not be a sum.
"""

import inspect
import math
import warnings
from collections.abc import Callable, Collection, Iterator
from numbers import Real
from typing import Any, Self

import numpy as np
import torch

from recpatch.config.layout import Layout
from recpatch.config.user_code import import_object
from recpatch.data.batch import NO_ID
from recpatch.distributed.auc import owners_of
from recpatch.distributed.exchange import route_to, sum_over_ranks
from recpatch.distributed.failures import fail_together
from recpatch.distributed.groups import Group
from recpatch.errors import UserError
from recpatch.tasks.metrics import (
    Metric,
    MetricValues,
    PointwiseMetric,
    Resampler,
    combined,
    mean_resampler,
)

MetricFunction = Callable[..., Any]


class OwnMetric(Metric):
    """The mean of a function's values over the groups. Without groups, all rows are one."""

    def __init__(self, config_key: str, name: str, function: MetricFunction) -> None:
        super().__init__()
        self._config_key = f"{config_key}.{name}"
        self._name = name
        self._function = function
        # A function that suits a whole set may fail on a part, such as one without positives.
        self.is_of_part = False

    def update(
        self,
        predictions: torch.Tensor,
        labels: torch.Tensor,
        groups: torch.Tensor | None,
        weights: torch.Tensor | None,
        numbers: torch.Tensor,
    ) -> None:
        """`numbers` are the rows' numbers in their set."""
        self.add_columns({"predictions": predictions, "labels": labels, "numbers": numbers})
        self.add_columns({"groups": groups, "weights": weights})

    def compute(self, group: Group) -> MetricValues:
        whole = self.map_rows(route_to(owners_of(self._group_keys(), group), group))
        with fail_together(group):
            values = [whole.value_of(rows) for rows in whole.groups()]
        defined = [value for value in values if math.isfinite(value)]
        local = torch.tensor([math.fsum(defined), len(defined)], dtype=torch.float64)
        total, count = sum_over_ranks(local, group).tolist()
        return {self._name: total / count if count else None}

    def resampler(self, units: np.ndarray, unit_count: int, group: Group = None) -> Resampler:
        whole, units = self.with_owners(self._group_keys(), units, group)
        if not self.has_column("groups"):
            rows = np.arange(len(units))

            def resample(counts: np.ndarray) -> dict[str, np.ndarray]:
                repeats = (of_units[units] for of_units in counts.astype(np.int64))
                values = [whole.value_of(rows.repeat(of_rows)) for of_rows in repeats]
                return {self._name: np.array(values)}

            return resample if len(rows) else lambda counts: {}

        groups = list(whole.groups())
        torn = sum(bool((units[rows] != units[rows[0]]).any()) for rows in groups)
        if sum_over_ranks(torch.tensor(torn), group):
            return lambda counts: {}  # A resample would tear such a group apart.
        values = np.array([whole.value_of(rows) for rows in groups])
        is_defined = np.isfinite(values)
        terms = np.column_stack([is_defined, np.where(is_defined, values, 0)])
        of_groups = units[[rows[0] for rows in groups]]
        return mean_resampler([self._name], terms, of_groups, unit_count, group)

    def _group_keys(self) -> torch.Tensor:
        if self.has_column("groups"):
            return self.column("groups")
        return torch.zeros_like(self.column("numbers"))

    def groups(self) -> Iterator[np.ndarray]:
        """Yield the rows of each group, in the order of the data."""
        keys = self._group_keys().numpy()
        order = np.lexsort([self.column("numbers").numpy(), keys])
        order = order[keys[order] != NO_ID]
        if len(order):
            keys = keys[order]
            yield from np.split(order, np.flatnonzero(keys[1:] != keys[:-1]) + 1)

    def value_of(self, rows: np.ndarray) -> float:
        if not self.is_of_part:
            return self._call(rows)
        try:
            with warnings.catch_warnings(action="ignore"):
                return self._call(rows)
        except Exception:
            return math.nan

    def _call(self, rows: np.ndarray) -> float:
        labels = self.column("labels").numpy()[rows]
        predictions = self.column("predictions").numpy()[rows]
        options = {}
        if self.has_column("weights"):
            options["sample_weight"] = self.column("weights").numpy()[rows]
        try:
            value = self._function(labels, predictions, **options)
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
    """The metrics of a pointwise task's type, followed by those that the config adds.

    `replaced` names metrics of the type to leave out.
    """

    def __init__(
        self,
        task: str,
        of_type: PointwiseMetric,
        own: dict[str, MetricFunction],
        replaced: Collection[str] = (),
    ) -> None:
        super().__init__()
        self._replaced = replaced
        self._key = f"tasks.{task}.metrics"
        self.of_type = of_type
        self.own = {name: OwnMetric(self._key, name, own[name]) for name in own}

    def map_rows(self, function: Callable[[torch.Tensor], torch.Tensor]) -> Self:
        mapped = super().map_rows(function)
        mapped.of_type = self.of_type.map_rows(function)
        mapped.own = {name: metric.map_rows(function) for name, metric in self.own.items()}
        for metric in mapped.own.values():
            metric.is_of_part = True
        return mapped

    def compute(self, group: Group) -> MetricValues:
        values = {n: v for n, v in self.of_type.compute(group).items() if n not in self._replaced}
        for metric in self.own.values():
            values |= metric.compute(group)
        return values

    def resampler(self, units: np.ndarray, unit_count: int, group: Group = None) -> Resampler:
        resample_type = self.of_type.resampler(units, unit_count, group)

        def not_replaced(counts: np.ndarray) -> dict[str, np.ndarray]:
            return {name: v for name, v in resample_type(counts).items() if name not in self.own}

        return combined(
            [not_replaced, *(m.resampler(units, unit_count, group) for m in self.own.values())]
        )

    def calibration_curve(self, group: Group) -> list[dict[str, float]]:
        return self.of_type.calibration_curve(group)


def import_metrics(layout: Layout, task: str) -> dict[str, MetricFunction]:
    """Return the function of each of a task's `metrics`."""
    functions = {}
    for name, options in (layout.pointwise_tasks[task].metrics or {}).items():
        key = "tasks", task, "metrics", name, "function"
        try:
            function = import_object(options.function)
        except UserError as error:
            raise layout.error(key, str(error)) from None
        if isinstance(function, type) or not callable(function):
            raise layout.error(key, f"{options.function} is not a function")
        if layout.weighs_metrics and not _takes_weights(function):
            remedy = "or set evaluation.weighted: false"
            problem = (
                f"with data.sample_weight, {options.function} must take sample_weight, {remedy}"
            )
            raise layout.error(key, problem)
        functions[name] = function
    return functions


def _takes_weights(function: MetricFunction) -> bool:
    try:
        return "sample_weight" in inspect.signature(function).parameters
    except ValueError:  # A built-in without a signature.
        return False
