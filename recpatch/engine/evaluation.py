"""The metrics of a set of rows, over all ranks."""

from collections.abc import Callable
from typing import Any

import torch

from recpatch.data.cache import Dataset
from recpatch.data.order import BatchOrder, ByRankOrder
from recpatch.distributed.exchange import sum_over_ranks
from recpatch.engine.sharded import ShardedModel
from recpatch.tasks.retrieval import InBatchTask

_SMALLEST_BATCH = 256


def evaluate(
    model: ShardedModel, dataset: Dataset, name: str, after_batch: Callable[[], None]
) -> dict[str, Any]:
    """`loss`, `rows` as counted on the ranks, and each task's metrics under its name."""
    batch_size = max(model.config.train.batch_size, _SMALLEST_BATCH)
    for task in model.tasks:
        if isinstance(task, InBatchTask):
            _compute_item_vectors(model, task, dataset, batch_size)
    tallies = {task.name: task.new_tally() for task in model.tasks}
    sums = torch.zeros(2, dtype=torch.float64, device=model.world.device)
    for result in model.score(dataset.sets[name], BatchOrder(len(dataset.sets[name]), batch_size)):
        for task in model.tasks:
            task.account(tallies[task.name], result.outputs[task.name], result.batch)
        sums[0] += result.loss_sum
        sums[1] += result.batch.real_rows
        after_batch()
    loss, rows = sum_over_ranks(sums, model.world.control).tolist()
    metrics = {task: tally.merge(model.world.control) for task, tally in tallies.items()}
    return {"loss": loss / rows, "rows": int(rows), **metrics}


def _compute_item_vectors(
    model: ShardedModel, task: InBatchTask, dataset: Dataset, batch_size: int
) -> None:
    assert dataset.catalogue is not None
    task.item_vectors = None
    order = ByRankOrder(len(dataset.catalogue), batch_size, model.world.size)
    task.item_vectors = torch.cat(
        [step.outputs[task.name] for step in model.score(dataset.catalogue, order)]
    )
