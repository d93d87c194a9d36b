"""`model`: the dense part."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Discriminator, Field, Tag

from recpatch.config.section import Count, ImportPath, Section, Share, Whole


class _Model(Section):
    embedding_dim: Count = 16

    def options(self) -> dict[str, Any]:
        """The keyword arguments of the model's class."""
        return self.model_dump(exclude={"type", "embedding_dim"})


class _RankingModel(_Model):
    hidden: list[Count] = Field(default_factory=lambda: [256, 128])
    dropout: Share = 0.0


class DeepFMConfig(_RankingModel):
    type: Literal["deepfm"]


class DLRMConfig(_RankingModel):
    type: Literal["dlrm"]
    bottom_hidden: list[Count] = Field(default_factory=lambda: [64])


class DCNv2Config(_RankingModel):
    type: Literal["dcnv2"]
    cross_layers: Whole = 2
    cross_rank: Count | None = None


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
    | Annotated[OwnModelConfig, Tag(OWN_MODEL)],
    Discriminator(_kind),
]
