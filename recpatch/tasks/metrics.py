"""Metrics that are exact on any number of ranks, since they merge from sums."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Self

import numpy as np
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from recpatch.data.batch import NO_ID, Batch
from recpatch.distributed.auc import (
    ScoreOrder,
    area_sums,
    auc_and_pr_auc,
    count_before,
    grouped_auc,
    owners_of,
    range_owners,
)
from recpatch.distributed.exchange import gather_tensors, route_to, send_rows, sum_over_ranks
from recpatch.distributed.groups import Group
from recpatch.errors import UserError
from recpatch.features.catalogue import Catalogue

# By name. A metric that is undefined, such as the AUC of one class, is None.
MetricValues = dict[str, float | None]
# Takes [resamples, units], how often each resample has each unit, such as a user. It returns the
# resamples' values of each metric that can be resampled, with NaN where one is undefined.
Resampler = Callable[[np.ndarray], dict[str, np.ndarray]]

_CALIBRATION_POINTS = 10
_LOGIT_BINS = 2048
# A resample's areas only show their spread, for which so many steps of the curve are enough.
_RESAMPLED_EDGES = 256


class RowValues:
    """Keeps some values of each of one rank's rows, on the CPU."""

    def __init__(self) -> None:
        self.parts: dict[str, list[torch.Tensor]] = {}

    def add_columns(self, columns: dict[str, torch.Tensor | None]) -> None:
        for name, values in columns.items():
            if values is not None:
                self.parts.setdefault(name, []).append(values.detach().to("cpu", copy=True))

    @property
    def column_names(self) -> list[str]:
        return list(self.parts)

    def has_column(self, name: str) -> bool:
        return name in self.parts

    def column(self, name: str) -> torch.Tensor:
        parts = self.parts[name]
        if len(parts) > 1:
            parts[:] = [torch.cat(parts)]
        return parts[0]

    def map_rows(self, function: Callable[[torch.Tensor], torch.Tensor]) -> Self:
        """Return a copy with the function applied to each column, to pick rows or to move them."""
        mapped = copy.copy(self)
        mapped.parts = {name: [function(self.column(name))] for name in self.parts}
        return mapped


class Metric(RowValues, ABC):
    """Accumulates one rank's rows of an evaluation. Every rank must update it with each batch."""

    @abstractmethod
    def compute(self, group: Group) -> MetricValues:
        """Return the metrics of all ranks' rows. Every rank must call this."""

    @abstractmethod
    def resampler(self, units: np.ndarray, unit_count: int, group: Group = None) -> Resampler:
        """Prepare a bootstrap of all ranks' rows, of which rank 0's gives every metric.

        `units` has the unit of each of this rank's rows. Every rank must call this.
        """

    def with_owners(
        self, keys: torch.Tensor, units: np.ndarray, group: Group
    ) -> tuple[Self, np.ndarray]:
        """Bring the rows of each key together on one rank. Returns those here, and their units."""
        send = route_to(owners_of(keys, group), group)
        return self.map_rows(send), send(torch.from_numpy(units)).numpy()

    def calibration_curve(self, group: Group) -> list[dict[str, float]]:
        """For bins of rows by score, return `rows`, and the `predicted` and the `actual` rate.

        Every rank must call this.
        """
        return []


class PointwiseMetric(Metric):
    @abstractmethod
    def update(
        self,
        outputs: torch.Tensor,
        labels: torch.Tensor,
        groups: torch.Tensor | None,
        weights: torch.Tensor | None = None,
    ) -> None:
        """Add some rows that have a label. `groups` are the codes of the task's group column."""

    def _weights(self, count: int) -> torch.Tensor:
        if self.has_column("weights"):
            return self.column("weights").double()
        return torch.ones(count, dtype=torch.float64)


def sums_by_unit(terms: np.ndarray, units: np.ndarray, unit_count: int, group: Group) -> np.ndarray:
    """Add up all ranks' [rows, terms] to [units, terms]."""
    sums = np.column_stack([np.bincount(units, column, unit_count) for column in terms.T])
    return sum_over_ranks(torch.from_numpy(sums).double(), group).numpy()


def mean_resampler(
    names: list[str], terms: np.ndarray, units: np.ndarray, unit_count: int, group: Group
) -> Resampler:
    """Resample means. `terms` has each row's weight, and then its weighted value for each name."""
    sums = sums_by_unit(terms, units, unit_count, group)

    def resample(counts: np.ndarray) -> dict[str, np.ndarray]:
        weight, *totals = (counts @ sums).T
        return {name: total / weight for name, total in zip(names, totals, strict=True)}

    return resample


def combined(resamplers: list[Resampler]) -> Resampler:
    return lambda counts: {name: v for part in resamplers for name, v in part(counts).items()}


def mean_over_ranks(names: list[str], terms: torch.Tensor, group: Group) -> MetricValues:
    """`terms` are as for `mean_resampler`. Every rank must call this."""
    weight, *totals = sum_over_ranks(terms.sum(dim=0), group).tolist()
    return {
        name: total / weight if weight else None for name, total in zip(names, totals, strict=True)
    }


class MeanMetrics(PointwiseMetric):
    """The mean of each value that a task's `row_metrics` gives for a row."""

    def __init__(
        self, row_metrics: Callable[[torch.Tensor, torch.Tensor], dict[str, torch.Tensor]]
    ) -> None:
        super().__init__()
        self._row_metrics = row_metrics
        self._names: list[str] = []

    def update(
        self,
        outputs: torch.Tensor,
        labels: torch.Tensor,
        groups: torch.Tensor | None,
        weights: torch.Tensor | None = None,
    ) -> None:
        by_name = self._row_metrics(outputs, labels)
        for name, values in by_name.items():
            if not torch.is_tensor(values):
                raise UserError(f"row_metrics must give {name!r} a tensor, not {values!r:.60}")
            if values.shape != labels.shape[:1]:
                shapes = f"[{len(labels)}], not shape {list(values.shape)}"
                raise UserError(f"row_metrics must give {name!r} one value a row, {shapes}")
        self._names = self._names or list(by_name)
        terms = [torch.ones(len(labels)), *(by_name[name].cpu() for name in self._names)]
        stacked = torch.stack([term.double() for term in terms], dim=1)
        self.add_columns(
            {"terms": stacked if weights is None else stacked * weights.cpu()[:, None]}
        )

    def compute(self, group: Group) -> MetricValues:
        return mean_over_ranks(self._names, self.column("terms"), group)

    def resampler(self, units: np.ndarray, unit_count: int, group: Group = None) -> Resampler:
        return mean_resampler(self._names, self.column("terms").numpy(), units, unit_count, group)


class RegressionMetrics(MeanMetrics):
    def __init__(self) -> None:
        super().__init__(self._errors)

    @staticmethod
    def _errors(outputs: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        errors = (outputs.double() - labels.double()).abs()
        return {"mse": errors.square(), "mae": errors}

    def compute(self, group: Group) -> MetricValues:
        means = super().compute(group)
        mse = means["mse"]
        return {"rmse": None if mse is None else math.sqrt(mse), "mae": means["mae"]}

    def resampler(self, units: np.ndarray, unit_count: int, group: Group = None) -> Resampler:
        resample_means = super().resampler(units, unit_count, group)

        def resample(counts: np.ndarray) -> dict[str, np.ndarray]:
            means = resample_means(counts)
            return {"rmse": np.sqrt(means["mse"]), "mae": means["mae"]}

        return resample


class BinaryMetrics(PointwiseMetric):
    """Keeps every logit and label, which an exact AUC needs."""

    def __init__(self, grouped: bool) -> None:
        super().__init__()
        self._grouped = grouped

    def update(
        self,
        outputs: torch.Tensor,
        labels: torch.Tensor,
        groups: torch.Tensor | None,
        weights: torch.Tensor | None = None,
    ) -> None:
        as_bytes = labels.bool().byte()
        self.add_columns(
            {"logits": outputs, "labels": as_bytes, "groups": groups, "weights": weights}
        )

    def compute(self, group: Group) -> MetricValues:
        logits, labels, weights = self.as_doubles()
        local = torch.stack([term.sum() for term in self._terms()])
        of_sums = self._metrics_of_sums(*sum_over_ranks(local, group).numpy())
        auc, pr_auc = auc_and_pr_auc(logits, labels, weights, group)
        values = {"auc": auc, "pr_auc": pr_auc}
        values |= {name: float(v) if np.isfinite(v) else None for name, v in of_sums.items()}
        if self._grouped:
            keys = self.column("groups")
            known = keys != NO_ID
            columns = keys[known], logits[known], labels[known], weights[known]
            values["grouped_auc"] = grouped_auc(*columns, group)
        return values

    def resampler(self, units: np.ndarray, unit_count: int, group: Group = None) -> Resampler:
        """Every metric follows from the units' sums, so a resample makes no pass over the rows."""
        logits, labels, weights = (column.numpy() for column in self.as_doubles())
        sums = sums_by_unit(torch.stack(self._terms(), dim=1).numpy(), units, unit_count, group)
        by_score = _sums_by_unit_and_score(logits, labels, weights, units, unit_count, group)

        def resample(counts: np.ndarray) -> dict[str, np.ndarray]:
            values = self._metrics_of_sums(*(counts @ sums).T)
            positives, negatives = counts @ by_score
            wins, precisions = area_sums(positives, negatives)
            values["auc"] = wins / (positives.sum(axis=1) * negatives.sum(axis=1))
            values["pr_auc"] = precisions / positives.sum(axis=1)
            return values

        if not self._grouped:
            return resample
        whole, units = self.with_owners(self.column("groups"), units, group)
        keys, logits, labels, weights = (
            c.numpy() for c in (whole.column("groups"), *whole.as_doubles())
        )
        # A group is drawn as a whole, with the unit of its first row.
        _, first_rows = np.unique(keys, return_index=True)
        terms = ScoreOrder(logits, labels, keys).grouped_auc_terms(weights * (keys != NO_ID))
        of_groups = mean_resampler(["grouped_auc"], terms, units[first_rows], unit_count, group)
        return combined([resample, of_groups])

    def calibration_curve(self, group: Group) -> list[dict[str, float]]:
        logits, labels, weights = self.as_doubles()
        # Ranks add up a fine histogram of the logits, whose bins are then merged into deciles.
        edges = torch.linspace(-16, 16, _LOGIT_BINS - 1, dtype=torch.float64)
        columns = [torch.ones_like(labels), weights, weights * logits.sigmoid(), weights * labels]
        terms = torch.stack(columns, dim=1)
        local = terms.new_zeros(_LOGIT_BINS, 4).index_add(0, torch.bucketize(logits, edges), terms)
        histogram = sum_over_ranks(local, group)
        counts = histogram[:, 0]
        rows_below = counts.cumsum(0) - counts
        points = (rows_below * _CALIBRATION_POINTS / counts.sum().clamp(min=1)).long()
        sums = histogram.new_zeros(_CALIBRATION_POINTS + 1, 4).index_add(0, points, histogram)
        return [
            {"rows": int(rows), "predicted": predicted / weight, "actual": actual / weight}
            for rows, weight, predicted, actual in sums.tolist()
            if weight
        ]

    def as_doubles(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        logits, labels = self.column("logits").double(), self.column("labels").double()
        return logits, labels, self._weights(len(labels))

    def _terms(self) -> list[torch.Tensor]:
        """Return each row's share of the arguments of `_metrics_of_sums`."""
        logits, labels, weights = self.as_doubles()
        losses = binary_cross_entropy_with_logits(logits, labels, reduction="none")
        return [weights * term for term in (labels, 1 - labels, logits.sigmoid(), losses)]

    @staticmethod
    def _metrics_of_sums(
        positives: np.ndarray, negatives: np.ndarray, predicted: np.ndarray, loss: np.ndarray
    ) -> dict[str, np.ndarray]:
        """A metric that is undefined is not finite."""
        total = positives + negatives
        with np.errstate(divide="ignore", invalid="ignore"):
            entropy = -positives * np.log(positives / total) - negatives * np.log(negatives / total)
            return {
                "logloss": loss / total,
                "normalized_entropy": loss / entropy,
                "calibration": predicted / positives,
            }


def _sums_by_unit_and_score(
    scores: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray,
    units: np.ndarray,
    unit_count: int,
    group: Group,
) -> np.ndarray:
    """Return [2, units, bins]: the weight of the positives and of the negatives, by rising score.

    Each edge is a positive's score and has a bin of its own, so few positives give exact areas.
    """
    positives = torch.from_numpy(np.sort(scores[labels > 0]))
    positives = send_rows(positives, range_owners(positives, group), group).sort().values
    first, total = count_before(len(positives), group)
    step = max(1, -(-total // _RESAMPLED_EDGES))
    edges = np.unique(torch.cat(gather_tensors(positives[-first % step :: step], None, group)))
    bins = np.searchsorted(edges, scores, "left") + np.searchsorted(edges, scores, "right")
    shape = 2, unit_count, 2 * len(edges) + 1
    cells = np.ravel_multi_index(((labels == 0).astype(np.int64), units, bins), shape)
    sums = torch.from_numpy(np.bincount(cells, weights, math.prod(shape))).double()
    return sum_over_ranks(sums, group).numpy().reshape(shape)


class RetrievalMetrics(Metric):
    """By row, by user, and of the catalogue. Items are positions in that."""

    def __init__(self, cutoffs: list[int], catalogue: Catalogue, by_user: bool) -> None:
        super().__init__()
        self._cutoffs = list(dict.fromkeys(cutoffs))
        self._item_count = len(catalogue)
        self._available = catalogue.available
        self._by_user = by_user

    def update(
        self, batch: Batch, targets: torch.Tensor, places: torch.Tensor, best: torch.Tensor
    ) -> None:
        """Add each real row's item, its place counted from 1, and the best items, or -1."""
        self.add_columns({"numbers": batch.numbers_in_set(), "places": places, "best": best.int()})
        if self._by_user:
            users, items = batch.users_and_items().T
            earlier = torch.zeros_like(users)
            if batch.spans is not None:
                earlier = batch.spans[: batch.real_rows].diff()[:, 0]
            self.add_columns(
                {"users": users, "items": items, "targets": targets, "earlier": earlier}
            )

    def compute(self, group: Group) -> MetricValues:
        values = self.compute_by_row(group)
        if self._by_user:
            of_own_users = self.map_rows(route_to(owners_of(self.column("users"), group), group))
            names, terms, _ = of_own_users.user_terms()
            values |= mean_over_ranks(names, torch.from_numpy(terms), group)
        for k in self._cutoffs:
            listed = self.column("best")[:, :k]
            is_listed = torch.zeros(self._item_count, dtype=torch.int32)
            is_listed[listed[listed >= 0].long()] = 1
            count = int(sum_over_ranks(is_listed, group).count_nonzero())
            values[f"coverage@{k}"] = count / self._available if self._available else None
        return values

    def compute_by_row(self, group: Group) -> MetricValues:
        """Return only the metrics that are means over the rows."""
        return mean_over_ranks(*self._row_terms(), group)

    def resampler(self, units: np.ndarray, unit_count: int, group: Group = None) -> Resampler:
        """Coverage is left out: a resample repeats users, and so always covers less."""
        names, row_terms = self._row_terms()
        parts = [mean_resampler(names, row_terms.numpy(), units, unit_count, group)]
        if self._by_user:
            whole, units = self.with_owners(self.column("users"), units, group)
            names, terms, first_rows = whole.user_terms()
            parts.append(mean_resampler(names, terms, units[first_rows], unit_count, group))
        return combined(parts)

    def _row_terms(self) -> tuple[list[str], torch.Tensor]:
        places = self.column("places")
        gains = {}
        for k in self._cutoffs:
            gains[f"hr@{k}"] = (places <= k).double()
            gains[f"ndcg@{k}"] = (places <= k) / (places + 1).log2()
        gains["mrr"] = 1 / places
        return list(gains), torch.stack([torch.ones_like(places), *gains.values()], dim=1)

    def user_terms(self) -> tuple[list[str], np.ndarray, np.ndarray]:
        """Return the metrics' names, each user's terms of their means, and the user's first row.

        A user's distinct items are all looked for in the list of that first row. A later row's
        history would hold some of them.
        """
        users, items, targets, earlier, numbers, best = (
            self.column(name).numpy()
            for name in ("users", "items", "targets", "earlier", "numbers", "best")
        )
        rows = np.lexsort([numbers, earlier])
        rows = rows[users[rows] != NO_ID]
        _, firsts, user_of_row = np.unique(users[rows], return_index=True, return_inverse=True)
        first_rows = rows[firsts]
        pairs = np.column_stack([user_of_row, items[rows]])
        _, distinct = np.unique(pairs, axis=0, return_index=True)
        user_of_item = user_of_row[distinct]
        item_counts = np.bincount(user_of_item, minlength=len(first_rows))
        is_hit = best[first_rows[user_of_item]] == targets[rows[distinct], None]
        of_item, places = np.nonzero(is_hit)

        gains = {}
        for k in self._cutoffs:
            hit_users, hit_places = user_of_item[of_item[places < k]], places[places < k]
            hits = np.bincount(hit_users, minlength=len(first_rows))
            dcg = np.bincount(hit_users, 1 / np.log2(hit_places + 2), len(first_rows))
            ideal = np.cumsum(1 / np.log2(np.arange(item_counts.max(initial=0)) + 2))
            gains[f"user_recall@{k}"] = hits / item_counts
            gains[f"user_ndcg@{k}"] = dcg / ideal[np.minimum(item_counts, k) - 1]
        terms = np.column_stack([np.ones(len(first_rows)), *gains.values()])
        return list(gains), terms, first_rows
