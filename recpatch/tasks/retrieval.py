"""The heads of a retrieval task. Evaluation and prediction rank the whole catalogue.

A retrieval model returns "queries" and "items", whose dot products are the scores.
"""

from abc import abstractmethod

import torch
from torch import nn
from torch.nn.functional import cross_entropy, pad

from recpatch.config.schema.tasks import RetrievalTask
from recpatch.data.batch import NO_ID, Batch
from recpatch.distributed.rank_group import RankGroup
from recpatch.parallel import vocab_parallel_cross_entropy
from recpatch.parallel.collectives import gather_rows
from recpatch.parallel.topk import places_of_targets, vocab_parallel_topk
from recpatch.tasks.head import ModelOutputs, TaskHead
from recpatch.tasks.metrics import RetrievalMetrics


class RetrievalHead(TaskHead):
    def __init__(self, name: str, task: RetrievalTask, group: RankGroup) -> None:
        super().__init__(name)
        self.task = task
        self.group = group

    @abstractmethod
    def training_loss(self, outputs: ModelOutputs, batch: Batch) -> torch.Tensor: ...

    @abstractmethod
    def queries(self, outputs: ModelOutputs, batch: Batch) -> torch.Tensor:
        """Return one vector for each real row."""

    @abstractmethod
    def catalogue(self, outputs: ModelOutputs) -> torch.Tensor:
        """Return this rank's part of all items' vectors."""

    def forward(self, outputs: ModelOutputs, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        return self.training_loss(outputs, batch), self.queries(outputs, batch).detach()

    def new_metric(self) -> RetrievalMetrics:
        return RetrievalMetrics(self.task.k)

    def evaluate(
        self, outputs: ModelOutputs, batch: Batch, metric: RetrievalMetrics
    ) -> torch.Tensor:
        queries, items = self.queries(outputs, batch), self.catalogue(outputs)
        targets = self._targets(batch)
        metric.update(places_of_targets(queries, items, targets, self.group, batch.seen()))
        return self._full_softmax_loss(queries, items, targets, batch)

    def predict(self, outputs: ModelOutputs, batch: Batch, k: int) -> torch.Tensor:
        """Return the best `k` scores of each row, followed by their items' rows in the table."""
        scores, items = vocab_parallel_topk(
            self.queries(outputs, batch),
            self.catalogue(outputs),
            k,
            exclude=batch.seen(),
            group=self.group,
            per_rank_batch=True,
        )
        return torch.cat([scores.double(), items.double()], dim=1)

    def _targets(self, batch: Batch) -> torch.Tensor:
        """Return each real row's item, or NO_ID if it is unknown."""
        return batch.padded(self.task.item, 1)[: batch.real_rows, 0]

    def _full_softmax_loss(
        self, queries: torch.Tensor, items: torch.Tensor, targets: torch.Tensor, batch: Batch
    ) -> torch.Tensor:
        loss = vocab_parallel_cross_entropy(
            queries,
            items,
            targets,
            ignore_index=NO_ID,
            reduction="sum",
            group=self.group,
            per_rank_batch=True,
        )
        return self._rescale(loss, targets, batch)

    def _rescale(self, loss_sum: torch.Tensor, targets: torch.Tensor, batch: Batch) -> torch.Tensor:
        """Make the step's loss the mean over all ranks' known targets, and not over their rows."""
        known_targets = self.group.reduce(self._count_targets(targets, batch))
        return loss_sum * batch.global_rows / known_targets.clamp(min=1)

    def _count_targets(self, targets: torch.Tensor, batch: Batch) -> torch.Tensor:
        return (targets != NO_ID).sum()


class NextItemHead(RetrievalHead):
    """Trains with a full softmax on the item that follows each position of the history."""

    def __init__(self, name: str, task: RetrievalTask, group: RankGroup, history: str) -> None:
        super().__init__(name, task, group)
        self._history = history

    def training_loss(self, outputs: ModelOutputs, batch: Batch) -> torch.Tensor:
        queries = outputs["queries"][: batch.real_rows]
        history = batch.padded(self._history, queries.shape[1] - 1)[: batch.real_rows]
        # The history's items, followed by the row's own.
        next_items = pad(history, (0, 1), value=NO_ID).scatter(
            1, self._lengths(batch)[:, None], self._targets(batch)[:, None]
        )
        # A window's first item is left out, since it is the target of the window before.
        return self._full_softmax_loss(queries[:, 1:], outputs["items"], next_items[:, 1:], batch)

    def queries(self, outputs: ModelOutputs, batch: Batch) -> torch.Tensor:
        lengths = self._lengths(batch)
        return outputs["queries"][torch.arange(len(lengths), device=lengths.device), lengths]

    def catalogue(self, outputs: ModelOutputs) -> torch.Tensor:
        return outputs["items"]

    def _count_targets(self, targets: torch.Tensor, batch: Batch) -> torch.Tensor:
        if batch.whole is None:
            return super()._count_targets(targets, batch)
        # A micro-batch's loss is a part of the whole batch's mean.
        lengths, is_known = self._lengths(batch.whole), self._targets(batch.whole) != NO_ID
        return ((lengths - 1 + is_known.long()) * (lengths > 0)).sum()

    def _lengths(self, batch: Batch) -> torch.Tensor:
        _, lengths = batch.feature(self._history)
        return lengths[: batch.real_rows].long()


class InBatchHead(RetrievalHead):
    """Trains with a softmax over the items of the global batch, for a model with an item tower."""

    def __init__(
        self, name: str, task: RetrievalTask, group: RankGroup, item_counts: torch.Tensor
    ) -> None:
        super().__init__(name, task, group)
        frequency = item_counts.clamp(min=1) / item_counts.sum()
        self.log_frequency = nn.Buffer(frequency.log(), persistent=False)
        # The item tower's output for this rank's part of the catalogue. Set it before scoring.
        self.item_vectors: torch.Tensor | None = None

    def training_loss(self, outputs: ModelOutputs, batch: Batch) -> torch.Tensor:
        targets = self._targets(batch)
        (known,) = torch.where(targets != NO_ID)
        (sizes,) = self.group.all_gather_ints(len(known))
        items = gather_rows(outputs["items"][known], self.group, sizes)
        item_ids = gather_rows(targets[known], self.group, sizes)
        positives = sum(sizes[: self.group.rank]) + torch.arange(len(known), device=known.device)
        # The log-Q correction: a popular item is drawn as a negative more often than others.
        logits = outputs["queries"][known] @ items.T - self.log_frequency[item_ids]
        accidental_hits = (targets[known, None] == item_ids).scatter(1, positives[:, None], False)
        logits = logits.masked_fill(accidental_hits, -torch.inf)
        return self._rescale(cross_entropy(logits, positives, reduction="sum"), targets, batch)

    def queries(self, outputs: ModelOutputs, batch: Batch) -> torch.Tensor:
        return outputs["queries"][: batch.real_rows]

    def catalogue(self, outputs: ModelOutputs) -> torch.Tensor:
        assert self.item_vectors is not None
        return self.item_vectors
