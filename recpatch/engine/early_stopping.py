"""Keep track of the best evaluation, and say when better ones have stopped coming."""

from typing import Any

from recpatch.config.schema import Config
from recpatch.config.training import EarlyStopping
from recpatch.errors import UserError


class EarlyStopper:
    def __init__(self, config: Config, rule: EarlyStopping) -> None:
        self._rule = rule
        self._keys, self._sign = config.stopping_metrics()[rule.metric]
        self.best: dict[str, Any] | None = None
        self._evaluations_since_best = 0

    @property
    def should_stop(self) -> bool:
        return self._evaluations_since_best >= self._rule.patience

    def is_best(self, record: dict[str, Any]) -> bool:
        """Take note of an evaluation."""
        score = self._score(record)
        if self.best is not None and score <= self._score(self.best):
            self._evaluations_since_best += 1
            return False
        self.best, self._evaluations_since_best = record, 0
        return True

    def _score(self, record: dict[str, Any]) -> float:
        value: Any = record
        for key in self._keys:
            value = value[key]
        if value is None:
            raise UserError(
                f"train.early_stopping.metric: {self._rule.metric} is undefined, "
                "since the eval set lacks positives or negatives"
            )
        return self._sign * value
