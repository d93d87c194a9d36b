"""The whole config, and the rules that span its sections."""

import json
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, PrivateAttr, model_validator

from recpatch.config.data import DataConfig
from recpatch.config.features import (
    BinaryTaskConfig,
    FeatureConfig,
    IdFeature,
    NumberFeature,
    TaskConfig,
)
from recpatch.config.models import ModelConfig
from recpatch.config.origins import Origins
from recpatch.config.section import ConfigMistake, KeyPath, Section, Text, Whole
from recpatch.config.training import TrainConfig
from recpatch.errors import UserError, suggest

ShardingType = Literal["table_wise", "row_wise", "column_wise", "data_parallel"]

# A task's metrics sit beside these in a record of metrics.jsonl.
_RECORD_KEYS = ("step", "split", "loss", "elapsed_s", "epoch", "rows")
_LOWER_IS_BETTER = {"logloss", "normalized_entropy", "rmse", "mae"}


class Config(Section):
    output_dir: Text
    seed: Whole = 0
    data: DataConfig
    features: dict[Text, FeatureConfig]
    tasks: dict[Text, TaskConfig] = Field(min_length=1)
    model: ModelConfig
    sharding: dict[str, ShardingType] = Field(default_factory=dict)
    train: TrainConfig = TrainConfig()
    _origins: Origins = PrivateAttr(default_factory=Origins)

    def mistake(self, path: KeyPath, problem: str) -> UserError:
        """For what is found wrong with a key later on, such as a column that the data lacks."""
        return self._origins.mistake(path, problem)

    def written_at(self, origins: Origins) -> Self:
        self._origins = origins
        return self

    def to_json(self) -> str:
        places = list(self._origins.places.items())
        return json.dumps([self.model_dump(exclude_none=True), self._origins.source, places])

    @classmethod
    def from_json(cls, text: str) -> Self:
        values, source, places = json.loads(text)
        origins = Origins(source, {tuple(path): place for path, place in places})
        return cls.model_validate(values).written_at(origins)

    @property
    def id_features(self) -> dict[str, IdFeature]:
        return {name: f for name, f in self.features.items() if isinstance(f, IdFeature)}

    @property
    def number_features(self) -> dict[str, NumberFeature]:
        return {name: f for name, f in self.features.items() if isinstance(f, NumberFeature)}

    @property
    def cache_dir(self) -> Path:
        return Path(self.data.cache or Path(self.output_dir, "cache"))

    def stopping_metrics(self) -> dict[str, tuple[tuple[str, ...], int]]:
        """Each name that early stopping takes: its keys in a record, and 1 if more is better."""
        choices: dict[str, tuple[tuple[str, ...], int]] = {"loss": (("loss",), -1)}
        for name, task in self.tasks.items():
            metrics = ["rmse", "mae"]
            if isinstance(task, BinaryTaskConfig):
                metrics = ["auc", "logloss", "normalized_entropy"]
                metrics += ["grouped_auc"] if task.group_by else []
            for metric in metrics:
                choice = (name, metric), -1 if metric in _LOWER_IS_BETTER else 1
                choices[f"{name}.{metric}"] = choices[metric] = choice
        if len(self.tasks) > 1:
            return {key: choice for key, choice in choices.items() if key == ".".join(choice[0])}
        return choices

    @model_validator(mode="before")
    @classmethod
    def _a_name_is_its_column(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        named = {
            section: {
                name: {"column": name, **entry} if isinstance(entry, dict) else entry
                for name, entry in given[section].items()
            }
            for section in ("features", "tasks")
            if isinstance(given.get(section), dict)
        }
        return {**given, **named}

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        if not self.id_features:
            raise ConfigMistake(("features",), "at least one feature must have type id")
        for name in self.tasks:
            if name in _RECORD_KEYS:
                problem = f"the metrics use this name; rename the task, and set column: {name}"
                raise ConfigMistake(("tasks", name), problem)
        return self

    @model_validator(mode="after")
    def _check_sharding(self) -> Self:
        for name, kind in self.sharding.items():
            if name not in self.id_features:
                problem = f"not an id feature; {suggest(name, self.id_features)}"
                raise ConfigMistake(("sharding", name), problem)
            if self.id_features[name].zch and kind != "row_wise":
                raise ConfigMistake(("sharding", name), "a zch table can only be row_wise")
        return self

    @model_validator(mode="after")
    def _check_evaluation(self) -> Self:
        for key in ("eval_every", "early_stopping"):
            if getattr(self.train, key) and not (self.data.eval or self.data.split.eval):
                problem = "needs an eval set, from data.eval or data.split.eval"
                raise ConfigMistake(("train", key), problem)
        stopping = self.train.early_stopping
        if stopping and stopping.metric not in self.stopping_metrics():
            problem = f"unknown metric; {suggest(stopping.metric, self.stopping_metrics())}"
            raise ConfigMistake(("train", "early_stopping", "metric"), problem)
        return self
