"""Metrics that are exact on any number of ranks, since they merge from sums."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from recpatch.data.batch import NO_ID
from recpatch.distributed.collectives import sum_over_ranks
from recpatch.distributed.groups import Group
from recpatch.errors import UserError
from recpatch.tasks.auc import auc, grouped_auc

# By name. A metric that is undefined, such as the AUC of one class, is None.
MetricValues = dict[str, float | None]

_CALIBRATION_POINTS = 10
_LOGIT_BINS = 2048


class Metric(ABC):
    """Accumulates one rank's rows of an evaluation."""

    @abstractmethod
    def compute(self, group: Group) -> MetricValues:
        """Return the metrics of all ranks' rows. Every rank must call this."""

    def calibration_curve(self, group: Group) -> list[dict[str, float]]:
        """For bins of rows by score, return `rows`, and the `predicted` and the `actual` rate.

        Every rank must call this.
        """
        return []


class PointwiseMetric(Metric):
    @abstractmethod
    def update(
        self, outputs: torch.Tensor, labels: torch.Tensor, groups: torch.Tensor | None
    ) -> None:
        """Add some rows that have a label. `groups` are the codes of the task's group column."""


class MeanMetrics(PointwiseMetric):
    """The mean of each value that a task's `row_metrics` gives for a row."""

    def __init__(
        self, row_metrics: Callable[[torch.Tensor, torch.Tensor], dict[str, torch.Tensor]]
    ) -> None:
        self._row_metrics = row_metrics
        self._rows = 0
        self._sums: dict[str, float] = {}

    def update(
        self, outputs: torch.Tensor, labels: torch.Tensor, groups: torch.Tensor | None
    ) -> None:
        self._rows += len(labels)
        for name, values in self._row_metrics(outputs, labels).items():
            if not torch.is_tensor(values):
                raise UserError(f"row_metrics must give {name!r} a tensor, not {values!r:.60}")
            if values.shape != labels.shape[:1]:
                shapes = f"[{len(labels)}], not shape {list(values.shape)}"
                raise UserError(f"row_metrics must give {name!r} one value a row, {shapes}")
            self._sums[name] = self._sums.get(name, 0.0) + float(values.double().sum())

    def compute(self, group: Group) -> MetricValues:
        local = torch.tensor([self._rows, *self._sums.values()], dtype=torch.float64)
        rows, *sums = sum_over_ranks(local, group).tolist()
        return {
            name: total / rows if rows else None
            for name, total in zip(self._sums, sums, strict=True)
        }


class RegressionMetrics(MeanMetrics):
    def __init__(self) -> None:
        super().__init__(self._errors)

    @staticmethod
    def _errors(outputs: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        errors = (outputs.double() - labels.double()).abs()
        return {"mse": errors.square(), "mae": errors}

    def compute(self, group: Group) -> MetricValues:
        means = super().compute(group)
        mse = means.get("mse")
        return {"rmse": None if mse is None else math.sqrt(mse), "mae": means.get("mae")}


class BinaryMetrics(PointwiseMetric):
    """Keeps every logit and label, which an exact AUC needs."""

    def __init__(self, grouped: bool) -> None:
        self._grouped = grouped
        self._logits = [torch.empty(0)]
        self._labels = [torch.empty(0, dtype=torch.bool)]
        self._groups = [torch.empty(0, dtype=torch.int64)]

    def update(
        self, outputs: torch.Tensor, labels: torch.Tensor, groups: torch.Tensor | None
    ) -> None:
        self._logits.append(outputs.to("cpu", copy=True))
        self._labels.append(labels.bool().cpu())
        if groups is not None:
            self._groups.append(groups.to("cpu", copy=True))

    def compute(self, group: Group) -> MetricValues:
        logits, labels = self._logits_and_labels()
        loss = binary_cross_entropy_with_logits(logits, labels, reduction="sum")
        local = [loss.new_tensor(len(labels)), labels.sum(), logits.sigmoid().sum(), loss]
        rows, positives, predicted, loss_sum = sum_over_ranks(torch.stack(local), group).tolist()
        rate = positives / max(rows, 1)
        entropy = -sum(p * math.log(p) for p in (rate, 1 - rate) if p)
        values = {
            "auc": auc(logits, labels, group),
            "logloss": loss_sum / rows if rows else None,
            "normalized_entropy": loss_sum / rows / entropy if entropy else None,
            "calibration": predicted / positives if positives else None,
        }
        if self._grouped:
            keys = torch.cat(self._groups)
            known = keys != NO_ID
            values["grouped_auc"] = grouped_auc(keys[known], logits[known], labels[known], group)
        return values

    def calibration_curve(self, group: Group) -> list[dict[str, float]]:
        logits, labels = self._logits_and_labels()
        # Ranks add up a fine histogram of the logits, whose bins are then merged into deciles.
        edges = torch.linspace(-16, 16, _LOGIT_BINS - 1, dtype=torch.float64)
        terms = torch.stack([torch.ones_like(labels), logits.sigmoid(), labels], dim=1)
        local = terms.new_zeros(_LOGIT_BINS, 3).index_add(0, torch.bucketize(logits, edges), terms)
        histogram = sum_over_ranks(local, group)
        counts = histogram[:, 0]
        rows_below = counts.cumsum(0) - counts
        points = (rows_below * _CALIBRATION_POINTS / counts.sum().clamp(min=1)).long()
        sums = histogram.new_zeros(_CALIBRATION_POINTS + 1, 3).index_add(0, points, histogram)
        return [
            {"rows": int(rows), "predicted": predicted / rows, "actual": actual / rows}
            for rows, predicted, actual in sums.tolist()
            if rows
        ]

    def _logits_and_labels(self) -> tuple[torch.Tensor, torch.Tensor]:
        return torch.cat(self._logits).double(), torch.cat(self._labels).double()


class RetrievalMetrics(Metric):
    def __init__(self, cutoffs: list[int]) -> None:
        self._cutoffs = cutoffs
        self._positions = [torch.empty(0, dtype=torch.float64)]

    def update(self, positions: torch.Tensor) -> None:
        """Add the position of each row's item in its ranking, counted from 1."""
        self._positions.append(positions.cpu())

    def compute(self, group: Group) -> MetricValues:
        positions = torch.cat(self._positions)
        gains = {}
        for k in self._cutoffs:
            gains[f"hr@{k}"] = (positions <= k).double()
            gains[f"ndcg@{k}"] = (positions <= k) / (positions + 1).log2()
        gains["mrr"] = 1 / positions
        local = torch.stack([torch.ones_like(positions), *gains.values()]).sum(dim=1)
        rows, *totals = sum_over_ranks(local, group).tolist()
        return {name: total / rows for name, total in zip(gains, totals, strict=True)}
