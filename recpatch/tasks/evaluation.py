"""The metrics of a set of rows, over all ranks."""

from collections.abc import Iterable
from typing import Any

import torch

from recpatch.distributed.collectives import sum_over_ranks
from recpatch.distributed.groups import Group
from recpatch.errors import UserError
from recpatch.tasks.objective import StepResult

# No task can have this name, as none is empty.
CURVES = ""


def evaluate(tasks: Any, results: Iterable[StepResult], group: Group) -> dict[str, Any]:
    """`loss`, `rows` as counted on the ranks, each task's metrics under its name, and CURVES."""
    tallies = {task.name: task.new_tally() for task in tasks}
    loss_sum: Any = 0.0
    own_rows = 0
    for result in results:
        for task in tasks:
            task.account(tallies[task.name], result.outputs[task.name], result.batch)
        loss_sum, own_rows = loss_sum + result.loss_sum.double(), own_rows + result.batch.real_rows
    sums = torch.tensor([float(loss_sum), own_rows], dtype=torch.float64)
    loss, rows = sum_over_ranks(sums, group).tolist()
    if not rows:
        raise UserError("there are no rows to evaluate")
    metrics = {task: tally.merge(group) for task, tally in tallies.items()}
    curves = {task: curve for task, tally in tallies.items() if (curve := tally.calibration(group))}
    return {"loss": loss / rows, "rows": int(rows), **metrics, CURVES: curves}
