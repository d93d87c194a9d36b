"""Yes or no. The model's output is a logit."""

import math
from typing import Any

import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from recpatch.data.batch import Batch
from recpatch.distributed.collectives import sum_over_ranks
from recpatch.distributed.groups import Group
from recpatch.tasks.auc import auc, grouped_auc
from recpatch.tasks.base import Metric, Metrics
from recpatch.tasks.pointwise import LabelledTask

_GROUPS = 10
_NO_KEY = torch.iinfo(torch.int64).min


class BinaryTask(LabelledTask):
    def default_loss(self, outputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return binary_cross_entropy_with_logits(outputs, labels, reduction="none")

    def predict(self, outputs: dict[str, Any], batch: Batch, k: int) -> torch.Tensor:
        return super().predict(outputs, batch, k).sigmoid()

    def new_tally(self) -> Metric:
        return BinaryMetrics(self._key_column is not None)


class BinaryMetrics(Metric):
    def __init__(self, grouped: bool) -> None:
        self._logits, self._labels = [torch.empty(0)], [torch.empty(0, dtype=torch.bool)]
        self._keys = [torch.empty(0, dtype=torch.int64)] if grouped else None

    def add(self, outputs: torch.Tensor, labels: torch.Tensor, keys: torch.Tensor | None) -> None:
        self._logits.append(outputs.to("cpu", copy=True))
        self._labels.append(labels.bool().cpu())
        if self._keys is not None and keys is not None:
            self._keys.append(keys.to("cpu", copy=True))

    def calibration(self, group: Group) -> list[dict[str, float]]:
        logits, labels = torch.cat(self._logits).double(), torch.cat(self._labels).double()
        # Fine steps of the logit, which ranks can add up, are merged into about equal groups.
        steps = torch.bucketize(logits, torch.linspace(-16, 16, 2047, dtype=torch.float64))
        parts = torch.stack([torch.ones_like(labels), logits.sigmoid(), labels], dim=1)
        fine = sum_over_ranks(parts.new_zeros(2048, 3).index_add(0, steps, parts), group)
        before = fine[:, 0].cumsum(0) - fine[:, 0]
        groups = (before * _GROUPS / fine[:, 0].sum().clamp(min=1)).long()
        sums = fine.new_zeros(_GROUPS + 1, 3).index_add(0, groups, fine).tolist()
        return [{"rows": int(n), "predicted": p / n, "actual": a / n} for n, p, a in sums if n]

    def merge(self, group: Group) -> Metrics:
        logits, labels = torch.cat(self._logits).double(), torch.cat(self._labels).double()
        loss = binary_cross_entropy_with_logits(logits, labels, reduction="sum")
        sums = torch.stack(
            [loss.new_tensor(len(labels)), labels.sum(), logits.sigmoid().sum(), loss]
        )
        rows, positives, predicted, loss_sum = sum_over_ranks(sums, group).tolist()
        rate = positives / max(rows, 1)
        entropy = -sum(share * math.log(share) for share in (rate, 1 - rate) if share)
        metrics = {
            "auc": auc(logits, labels, group),
            "logloss": loss_sum / rows if rows else None,
            "normalized_entropy": loss_sum / rows / entropy if entropy else None,
            "calibration": predicted / positives if positives else None,
        }
        if self._keys is not None:
            keys = torch.cat(self._keys)
            keyed = keys != _NO_KEY
            metrics["grouped_auc"] = grouped_auc(keys[keyed], logits[keyed], labels[keyed], group)
        return metrics
