"""Evaluate a set of rows over all ranks."""

from collections.abc import Iterable
from typing import Any

import torch

from recpatch.data.batch import Batch
from recpatch.distributed.collectives import sum_over_ranks
from recpatch.distributed.groups import Group
from recpatch.errors import UserError
from recpatch.tasks.head import ModelOutputs
from recpatch.tasks.objective import Objective

# The key of the calibration curves, in saved evaluations too. No task can have an empty name.
CURVES = ""


def evaluate(
    objective: Objective, batches: Iterable[tuple[Batch, ModelOutputs]], group: Group
) -> dict[str, Any]:
    """Return `loss`, `rows`, each task's metrics under its name, and CURVES.

    Every rank must call this.
    """
    metrics = {head.name: head.new_metric() for head in objective.tasks}
    loss_sum: Any = 0.0
    local_rows = 0
    for batch, outputs in batches:
        loss_sum = loss_sum + objective.evaluate(outputs, batch, metrics).double()
        local_rows += batch.real_rows
    local_sums = torch.tensor([float(loss_sum), local_rows], dtype=torch.float64)
    loss, rows = sum_over_ranks(local_sums, group).tolist()
    if not rows:
        raise UserError("there are no rows to evaluate")
    values = {task: metric.compute(group) for task, metric in metrics.items()}
    curves = {task: metric.calibration_curve(group) for task, metric in metrics.items()}
    curves = {task: curve for task, curve in curves.items() if curve}
    return {"loss": loss / rows, "rows": int(rows), **values, CURVES: curves}
