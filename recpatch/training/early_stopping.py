"""Find the best evaluation, and say when better ones have stopped coming."""

from typing import Any

from recpatch.config.schema.root import Config
from recpatch.errors import UserError
from recpatch.runs.metrics_log import Record


def improvements(config: Config, evaluations: list[Record]) -> list[Record]:
    """Each that was the best so far. None without early stopping."""
    found: list[Record] = []
    for record in evaluations if config.train.early_stopping else ():
        if not found or _score(config, record) > _score(config, found[-1]):
            found.append(record)
    return found


def should_stop(config: Config, evaluations: list[Record]) -> bool:
    rule, best = config.train.early_stopping, improvements(config, evaluations)[-1:]
    return bool(
        rule and best and sum(r["step"] > best[0]["step"] for r in evaluations) >= rule.patience
    )


def _score(config: Config, record: Record) -> float:
    assert config.train.early_stopping is not None
    metric = config.train.early_stopping.metric
    keys, sign = config.stopping_metrics()[metric]
    value: Any = record
    for key in keys:
        value = value[key]
    if value is None:
        raise UserError(
            f"train.early_stopping.metric: {metric} is undefined, "
            "since the eval set lacks positives or negatives"
        )
    return sign * value
