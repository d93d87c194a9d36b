"""The whole config."""

import json
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, PrivateAttr, model_validator

from recpatch.config.schema.base import ConfigKeyError, KeyPath, NonNegativeInt, Section, Text
from recpatch.config.schema.cross_checks import check_rules
from recpatch.config.schema.data import DataConfig
from recpatch.config.schema.features import (
    FeatureConfig,
    HistoryFeature,
    NumberFeature,
    Pretrained,
    SequenceFeature,
    TableFeature,
)
from recpatch.config.schema.models import ModelConfig
from recpatch.config.schema.source_locations import SourceLocations
from recpatch.config.schema.tasks import (
    BinaryTaskConfig,
    LabelledTaskConfig,
    RetrievalTaskConfig,
    TaskConfig,
)
from recpatch.config.schema.training import TrainConfig
from recpatch.errors import UserError

ShardingType = Literal["table_wise", "row_wise", "table_row_wise", "column_wise", "data_parallel"]

_WITHOUT_COLUMN = ("history", "retrieval")


class Config(Section):
    output_dir: Text
    seed: NonNegativeInt = 0
    data: DataConfig
    features: dict[Text, FeatureConfig]
    tasks: dict[Text, TaskConfig] = Field(min_length=1)
    model: ModelConfig
    sharding: dict[str, ShardingType] = Field(default_factory=dict)
    train: TrainConfig = TrainConfig()
    _origins: SourceLocations = PrivateAttr(default_factory=SourceLocations)

    def error(self, path: KeyPath, problem: str) -> UserError:
        """For what is found wrong with a key later on, such as a column that the data lacks."""
        return self._origins.error(path, problem)

    def written_at(self, origins: SourceLocations) -> Self:
        self._origins = origins
        return self

    def to_json(self) -> str:
        places = list(self._origins.places.items())
        return json.dumps([self.model_dump(exclude_none=True), self._origins.source, places])

    @classmethod
    def from_json(cls, text: str) -> Self:
        values, source, places = json.loads(text)
        origins = SourceLocations(source, {tuple(path): place for path, place in places})
        return cls.model_validate(values).written_at(origins)

    @property
    def id_features(self) -> dict[str, TableFeature]:
        """With buckets and times, which are looked up in a table too."""
        return {name: f for name, f in self.features.items() if isinstance(f, TableFeature)}

    @property
    def number_columns(self) -> list[str]:
        """The feature that each of a row's numbers belongs to."""
        return [name for name, f in self.number_features.items() for _ in range(f.width)]

    def table_of(self, name: str) -> str:
        """The feature that owns the table which this one reads."""
        name = getattr(self.features[name], "of", name)
        return getattr(self.features[name], "table", None) or name

    def dim_of(self, name: str) -> int:
        return self.id_features[self.table_of(name)].dim or self.model.embedding_dim

    def files(self) -> dict[KeyPath, str]:
        """Each key that names data files, and its value."""
        found: dict[KeyPath, str] = {("data", key): path for key, path in self.data.paths().items()}
        found |= {("data", "join", n, "path"): join.path for n, join in enumerate(self.data.join)}
        pretrained = self.pretrained_files.items()
        return found | {
            ("features", name, "pretrained", "path"): file.path for name, file in pretrained
        }

    def rechecked(self) -> Self:
        """After the files have added to it."""
        try:
            check_rules(self)
        except ConfigKeyError as mistake:
            raise self.error(mistake.path, mistake.problem) from None
        return self

    @property
    def pretrained_files(self) -> dict[str, Pretrained]:
        return {name: f.pretrained for name, f in self.id_features.items() if f.pretrained}

    @property
    def number_features(self) -> dict[str, NumberFeature]:
        return {name: f for name, f in self.features.items() if isinstance(f, NumberFeature)}

    @property
    def sequence_features(self) -> dict[str, SequenceFeature | HistoryFeature]:
        kinds = SequenceFeature, HistoryFeature
        return {name: f for name, f in self.features.items() if isinstance(f, kinds)}

    @property
    def single_id_features(self) -> list[str]:
        return [name for name, feature in self.id_features.items() if not feature.has_bags]

    @property
    def labelled_tasks(self) -> dict[str, LabelledTaskConfig]:
        return {name: t for name, t in self.tasks.items() if isinstance(t, LabelledTaskConfig)}

    @property
    def grouped_tasks(self) -> dict[str, str]:
        """Each task that has `group_by`, and that column."""
        tasks = self.tasks.items()
        return {n: t.group_by for n, t in tasks if isinstance(t, BinaryTaskConfig) and t.group_by}

    @property
    def retrieval(self) -> RetrievalTaskConfig | None:
        return next((t for t in self.tasks.values() if isinstance(t, RetrievalTaskConfig)), None)

    @property
    def cache_dir(self) -> Path:
        return Path(self.data.cache or Path(self.output_dir, "cache"))

    def stopping_metrics(self) -> dict[str, tuple[tuple[str, ...], int]]:
        """Each name that early stopping takes: its keys in a record, and 1 if more is better."""
        choices: dict[str, tuple[tuple[str, ...], int]] = {"loss": (("loss",), -1)}
        for name, task in self.tasks.items():
            for metric, sign in task.metrics().items():
                choices[f"{name}.{metric}"] = (name, metric), sign
                if len(self.tasks) == 1:
                    choices[metric] = (name, metric), sign
        return choices

    @model_validator(mode="before")
    @classmethod
    def _a_name_is_its_column(cls, given: Any) -> Any:
        def completed(name: str, entry: Any) -> Any:
            has_column = isinstance(entry, dict) and entry.get("type") not in _WITHOUT_COLUMN
            return {"column": name, **entry} if has_column else entry

        if not isinstance(given, dict):
            return given
        named = {
            section: {name: completed(name, entry) for name, entry in given[section].items()}
            for section in ("features", "tasks")
            if isinstance(given.get(section), dict)
        }
        return {**given, **named}

    @model_validator(mode="after")
    def _follows_the_rules(self) -> Self:
        check_rules(self)
        return self
