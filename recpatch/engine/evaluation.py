"""The metrics of a set of rows, over all ranks."""

from typing import Any

import torch

from recpatch.data.parsing import grouped_tasks
from recpatch.data.rows import Rows
from recpatch.distributed.exchange import sum_over_ranks
from recpatch.engine.sharded import ShardedModel


def evaluate(model: ShardedModel, rows: Rows) -> dict[str, Any]:
    """`loss`, `rows` as counted on the ranks, and each task's metrics under its name."""
    tallies = {task.name: task.new_tally() for task in model.tasks}
    loss_sum, count = torch.zeros((), dtype=torch.float64, device=model.world.device), 0
    for result in model.score(rows):
        batch, real = result.batch, slice(result.batch.real_rows)
        keys = dict(zip(grouped_tasks(model.config), batch.groups[real].T, strict=True))
        for (name, tally), labels in zip(tallies.items(), batch.labels[real].T, strict=True):
            tally.add(result.outputs[name], labels, keys.get(name))
        loss_sum += result.loss_sum
        count += batch.real_rows

    control = model.world.control
    loss, total = sum_over_ranks(
        torch.stack([loss_sum, loss_sum.new_tensor(count)]), control
    ).tolist()
    metrics = {name: tally.merge(control) for name, tally in tallies.items()}
    return {"loss": loss / total, "rows": int(total), **metrics}
