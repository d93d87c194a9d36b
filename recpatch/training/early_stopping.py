"""Find the best evaluation, and say when better ones have stopped coming."""

from typing import Any

from recpatch.config.root import Config
from recpatch.errors import UserError
from recpatch.runs.metrics_log import Record


def improvements(config: Config, evaluations: list[Record]) -> list[Record]:
    """Return each evaluation that beat all before it. Without early stopping there are none."""
    if not config.train.early_stopping:
        return []
    metric = config.train.early_stopping.metric
    improved: list[Record] = []
    for record in evaluations:
        if not improved or _score(config, metric, record) > _score(config, metric, improved[-1]):
            improved.append(record)
    return improved


def should_stop(config: Config, evaluations: list[Record]) -> bool:
    if not (config.train.early_stopping and evaluations):
        return False
    best = improvements(config, evaluations)[-1]
    evaluations_since = sum(record["step"] > best["step"] for record in evaluations)
    return evaluations_since >= config.train.early_stopping.patience


def _score(config: Config, metric: str, record: Record) -> float:
    """Return the metric's value, negated if lower is better."""
    keys, direction = config.stopping_metrics()[metric]
    value: Any = record
    for key in keys:
        if key not in value:
            raise UserError(f"train.early_stopping.metric: the task reports no {key!r}")
        value = value[key]
    if value is None:
        raise UserError(
            f"train.early_stopping.metric: {metric} is undefined, "
            "since the eval set lacks positives or negatives"
        )
    return value if direction == "max" else -value
