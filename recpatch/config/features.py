"""`features`: what goes into the model."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from recpatch.config.section import ConfigMistake, Count, Section, Text


class IdFeature(Section):
    """Looked up in a table, by a vocabulary unless `hash` or `zch` gives the table's rows."""

    type: Literal["id"]
    column: Text
    hash: Count | None = None
    zch: Count | None = None
    separator: Text | None = None
    pooling: Literal["sum", "mean"] = "sum"

    @property
    def has_vocabulary(self) -> bool:
        return not (self.hash or self.zch)

    @model_validator(mode="after")
    def _one_kind_of_table(self) -> Self:
        if self.hash and self.zch:
            raise ConfigMistake(("zch",), "a feature takes hash or zch, not both")
        return self


class NumberFeature(Section):
    type: Literal["number"]
    column: Text
    transform: Literal["standardize", "log1p", "none"] = "standardize"


class _Sequence(Section):
    """Ids in order, oldest first, in the table of the id feature `of`. The newest are kept."""

    of: Text
    max_length: Count = Field(50, le=100_000)


class SequenceFeature(_Sequence):
    type: Literal["sequence"]
    column: Text
    separator: Text = "|"


class HistoryFeature(_Sequence):
    """What the row's user had before it, from the rows themselves."""

    type: Literal["history"]


FeatureConfig = Annotated[
    IdFeature | NumberFeature | SequenceFeature | HistoryFeature, Field(discriminator="type")
]
