"""Yes or no. The model's output is a logit."""

import math

import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from recpatch.distributed.exchange import sum_over_ranks
from recpatch.distributed.groups import Group
from recpatch.tasks.auc import auc, grouped_auc
from recpatch.tasks.labelled import LabelledTask
from recpatch.tasks.task import Metrics, Tally

_NO_KEY = torch.iinfo(torch.int64).min


class BinaryTask(LabelledTask):
    def default_loss(self, outputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return binary_cross_entropy_with_logits(outputs, labels, reduction="none")

    def new_tally(self) -> Tally:
        return BinaryTally(self._key_column is not None)


class BinaryTally(Tally):
    def __init__(self, grouped: bool) -> None:
        self._logits, self._labels = [torch.empty(0)], [torch.empty(0, dtype=torch.bool)]
        self._keys = [torch.empty(0, dtype=torch.int64)] if grouped else None

    def add(self, outputs: torch.Tensor, labels: torch.Tensor, keys: torch.Tensor | None) -> None:
        self._logits.append(outputs.to("cpu", copy=True))
        self._labels.append(labels.bool().cpu())
        if self._keys is not None and keys is not None:
            self._keys.append(keys.to("cpu", copy=True))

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
