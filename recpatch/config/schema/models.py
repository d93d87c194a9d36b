"""`model`: the dense part."""

from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Discriminator, Field, Tag, model_validator

from recpatch.config.schema.base import (
    ConfigKeyError,
    Fraction,
    ImportPath,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Section,
    Text,
)


class _Model(Section):
    embedding_dim: PositiveInt = 16

    def options(self) -> dict[str, Any]:
        """The keyword arguments of the model's class."""
        return self.model_dump(exclude={"type", "embedding_dim"})


class _WithHiddenLayers(_Model):
    hidden: list[PositiveInt] = Field(default_factory=lambda: [256, 128])
    dropout: Fraction = 0.0


class _RankingModel(_WithHiddenLayers):
    tensor_parallel: bool = False


class DeepFMConfig(_RankingModel):
    type: Literal["deepfm"]


class DLRMConfig(_RankingModel):
    type: Literal["dlrm"]
    bottom_hidden: list[PositiveInt] = Field(default_factory=lambda: [64])


class DCNv2Config(_RankingModel):
    type: Literal["dcnv2"]
    cross_layers: NonNegativeInt = 2
    cross_rank: PositiveInt | None = None


class DINConfig(_RankingModel):
    type: Literal["din"]
    attention_hidden: list[PositiveInt] = Field(default_factory=lambda: [32])


class MMoEConfig(_WithHiddenLayers):
    type: Literal["mmoe"]
    experts: PositiveInt = 4
    top_k: PositiveInt = 2
    tower_hidden: list[PositiveInt] = Field(default_factory=lambda: [64])
    balance_weight: NonNegativeFloat = 0.01
    expert_parallel: bool = False

    @model_validator(mode="after")
    def _enough_experts(self) -> Self:
        if self.top_k > self.experts:
            raise ConfigKeyError(
                ("top_k",), f"{self.top_k} is more than the {self.experts} experts"
            )
        return self


class SASRecConfig(_Model):
    type: Literal["sasrec"]
    embedding_dim: PositiveInt = 64
    layers: PositiveInt = 2
    heads: PositiveInt = 2
    dropout: Fraction = 0.0

    @model_validator(mode="after")
    def _whole_heads(self) -> Self:
        if self.embedding_dim % self.heads:
            raise ValueError(
                f"embedding_dim ({self.embedding_dim}) must be a multiple of heads ({self.heads})"
            )
        return self


class TwoTowerConfig(_WithHiddenLayers):
    type: Literal["two_tower"]
    embedding_dim: PositiveInt = 64
    hidden: list[PositiveInt] = Field(default_factory=list)
    item_features: list[Text] = Field(default_factory=list)
    temperature: PositiveFloat = 0.1


class OwnModelConfig(_Model):
    """A user's class. Its other keys are held against the class's constructor."""

    model_config = ConfigDict(extra="allow")
    type: ImportPath


OWN_MODEL = "package.module:Class"


def _kind(model: Any) -> str | None:
    kind = model.get("type") if isinstance(model, dict) else getattr(model, "type", None)
    return None if kind is None else OWN_MODEL if ":" in str(kind) else str(kind)


ModelConfig = Annotated[
    Annotated[DeepFMConfig, Tag("deepfm")]
    | Annotated[DLRMConfig, Tag("dlrm")]
    | Annotated[DCNv2Config, Tag("dcnv2")]
    | Annotated[DINConfig, Tag("din")]
    | Annotated[MMoEConfig, Tag("mmoe")]
    | Annotated[SASRecConfig, Tag("sasrec")]
    | Annotated[TwoTowerConfig, Tag("two_tower")]
    | Annotated[OwnModelConfig, Tag(OWN_MODEL)],
    Discriminator(_kind),
]
