"""`features` and `tasks`: what goes into the model, and what it is to predict."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from recpatch.config.section import ConfigMistake, Count, ImportPath, Positive, Section, Text


class IdFeature(Section):
    """Looked up in a table, by a vocabulary unless `hash` or `zch` gives the table's rows."""

    type: Literal["id"]
    column: Text
    hash: Count | None = None
    zch: Count | None = None
    separator: Text | None = None
    pooling: Literal["sum", "mean"] = "sum"

    @model_validator(mode="after")
    def _one_kind_of_table(self) -> Self:
        if self.hash and self.zch:
            raise ConfigMistake(("zch",), "a feature takes hash or zch, not both")
        return self


class NumberFeature(Section):
    type: Literal["number"]
    column: Text
    transform: Literal["standardize", "log1p", "none"] = "standardize"


class _Task(Section):
    column: Text
    weight: Positive = 1.0
    loss: ImportPath | None = None


class BinaryTaskConfig(_Task):
    type: Literal["binary"]
    at_least: float | None = None
    group_by: Text | None = None


class RegressionTaskConfig(_Task):
    type: Literal["regression"]


FeatureConfig = Annotated[IdFeature | NumberFeature, Field(discriminator="type")]
TaskConfig = Annotated[BinaryTaskConfig | RegressionTaskConfig, Field(discriminator="type")]
