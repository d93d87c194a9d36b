"""Find each row's item among the whole catalogue."""

from abc import abstractmethod
from typing import Any

import torch
from torch import nn
from torch.nn.functional import cross_entropy, pad

from recpatch.config.schema.tasks import RetrievalTaskConfig
from recpatch.data.batch import NO_ID, Batch
from recpatch.distributed.collectives import sum_over_ranks
from recpatch.distributed.groups import Group
from recpatch.distributed.rank_group import RankGroup
from recpatch.parallel import vocab_parallel_cross_entropy
from recpatch.parallel.collectives import gather_rows
from recpatch.parallel.topk import places_of_targets, vocab_parallel_topk
from recpatch.tasks.base import Metric, Metrics, Task


class RetrievalMetrics(Metric):
    def __init__(self, cutoffs: list[int]) -> None:
        self._cutoffs, self._places = cutoffs, [torch.empty(0, dtype=torch.float64)]

    def add(self, places: torch.Tensor) -> None:
        self._places.append(places.cpu())

    def merge(self, group: Group) -> Metrics:
        places, gains = torch.cat(self._places), {}
        for k in self._cutoffs:
            gains[f"hr@{k}"] = (places <= k).double()
            gains[f"ndcg@{k}"] = (places <= k) / (places + 1).log2()
        gains["mrr"] = 1 / places
        sums = torch.stack([torch.ones_like(places), *gains.values()]).sum(dim=1)
        rows, *totals = sum_over_ranks(sums, group).tolist()
        return {name: total / rows for name, total in zip(gains, totals, strict=True)}


class RetrievalTask(Task):
    def __init__(self, name: str, config: RetrievalTaskConfig, team: RankGroup) -> None:
        super().__init__(name)
        self.config, self.team = config, team

    @abstractmethod
    def training_loss(
        self, outputs: dict[str, Any], batch: Batch, targets: torch.Tensor
    ) -> torch.Tensor: ...

    @abstractmethod
    def queries(self, outputs: dict[str, Any], batch: Batch) -> torch.Tensor:
        """One for each real row."""

    @abstractmethod
    def catalogue(self, outputs: dict[str, Any]) -> torch.Tensor | None:
        """This rank's part of the items' vectors, or None while they are being computed."""

    def forward(self, outputs: dict[str, Any], batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        targets = batch.padded(self.config.item, 1)[: batch.real_rows, 0]
        queries = self.queries(outputs, batch).detach()
        if self.training:
            return self.training_loss(outputs, batch, targets), queries
        if (items := self.catalogue(outputs)) is None:
            return queries.new_zeros(()), outputs["items"][: batch.real_rows]
        places = places_of_targets(queries, items, targets, self.team, batch.seen())
        return self.softmax_loss(queries, items, targets, batch), places

    def predict(self, outputs: dict[str, Any], batch: Batch, k: int) -> torch.Tensor:
        queries, items = self.queries(outputs, batch), self.catalogue(outputs)
        assert items is not None
        options: dict[str, Any] = {"group": self.team, "per_rank_batch": True}
        best = vocab_parallel_topk(queries, items, k, exclude=batch.seen(), **options)
        return torch.cat([part.double() for part in best], dim=1)

    def softmax_loss(
        self, queries: torch.Tensor, items: torch.Tensor, targets: torch.Tensor, batch: Batch
    ) -> torch.Tensor:
        loss = vocab_parallel_cross_entropy(
            queries,
            items,
            targets,
            ignore_index=NO_ID,
            reduction="sum",
            group=self.team,
            per_rank_batch=True,
        )
        return self.per_row(loss, targets, batch)

    def per_row(self, loss: torch.Tensor, targets: torch.Tensor, batch: Batch) -> torch.Tensor:
        """Scaled so that the step's loss is the mean over all ranks' known targets."""
        return loss * batch.global_rows / self.team.reduce((targets != NO_ID).sum()).clamp(min=1)

    def new_tally(self) -> Metric:
        return RetrievalMetrics(self.config.k)

    def account(self, tally: Any, found: torch.Tensor, batch: Batch) -> None:
        tally.add(found)


class NextItemTask(RetrievalTask):
    """A full softmax for what follows each item of the history, and so in the end the row's own."""

    def __init__(
        self, name: str, config: RetrievalTaskConfig, team: RankGroup, history: str
    ) -> None:
        super().__init__(name, config, team)
        self._history = history

    def training_loss(
        self, outputs: dict[str, Any], batch: Batch, targets: torch.Tensor
    ) -> torch.Tensor:
        queries = outputs["queries"][: batch.real_rows]
        history = batch.padded(self._history, queries.shape[1] - 1)[: batch.real_rows]
        following = pad(history, (0, 1), value=NO_ID).scatter(
            1, self._lengths(batch)[:, None], targets[:, None]
        )
        # A window's first item is the target of the window before it.
        return self.softmax_loss(queries[:, 1:], outputs["items"], following[:, 1:], batch)

    def queries(self, outputs: dict[str, Any], batch: Batch) -> torch.Tensor:
        lengths = self._lengths(batch)
        return outputs["queries"][torch.arange(len(lengths), device=lengths.device), lengths]

    def catalogue(self, outputs: dict[str, Any]) -> torch.Tensor:
        return outputs["items"]

    def _lengths(self, batch: Batch) -> torch.Tensor:
        return batch.feature(self._history)[1][: batch.real_rows].long()


class InBatchTask(RetrievalTask):
    """A softmax over the items of all ranks' rows."""

    def __init__(
        self, name: str, config: RetrievalTaskConfig, team: RankGroup, counts: torch.Tensor
    ) -> None:
        super().__init__(name, config, team)
        self.log_frequency = nn.Buffer((counts.clamp(min=1) / counts.sum()).log(), persistent=False)
        self.item_vectors: torch.Tensor | None = None

    def training_loss(
        self, outputs: dict[str, Any], batch: Batch, targets: torch.Tensor
    ) -> torch.Tensor:
        (known,) = torch.where(targets != NO_ID)
        (sizes,) = self.team.all_gather_ints(len(known))
        items = gather_rows(outputs["items"][known], self.team, sizes)
        ids = gather_rows(targets[known], self.team, sizes)
        own = sum(sizes[: self.team.rank]) + torch.arange(len(known), device=known.device)
        # A popular item is a negative more often than its due, which this takes back.
        logits = outputs["queries"][known] @ items.T - self.log_frequency[ids]
        accidental = (targets[known, None] == ids).scatter(1, own[:, None], False)
        loss = cross_entropy(logits.masked_fill(accidental, -torch.inf), own, reduction="sum")
        return self.per_row(loss, targets, batch)

    def queries(self, outputs: dict[str, Any], batch: Batch) -> torch.Tensor:
        return outputs["queries"][: batch.real_rows]

    def catalogue(self, outputs: dict[str, Any]) -> torch.Tensor | None:
        return self.item_vectors
