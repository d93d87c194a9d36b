"""The options of sequence features that are sections of their own."""

from typing import Literal, Self

from pydantic import Field, model_validator

from recpatch.config.schema.base import Fraction, PositiveInt, Section, Text

EncoderType = Literal["sasrec", "hstu"]


class SequenceEncoder(Section):
    type: EncoderType = Field(description="the kind of blocks, as in the model of that name")
    layers: PositiveInt = Field(default=1, description="the number of blocks")
    heads: PositiveInt = Field(default=1, description="the number of attention heads")
    dropout: Fraction = Field(default=0.0, description="the dropout rate inside the encoder")


class RowFilter(Section):
    """Reads its column as a binary task reads its label."""

    column: Text = Field(description="a row is kept if this column holds 1, true or yes")
    at_least: float | None = Field(
        default=None, description="keep the rows with a number of at least this instead"
    )
    positive: Text | bool | float | None = Field(
        default=None, description="keep the rows with this value instead"
    )

    @model_validator(mode="after")
    def _check_one_rule(self) -> Self:
        if self.at_least is not None and self.positive is not None:
            raise ValueError("where takes at_least or positive, not both")
        return self
