"""`tasks`: what the model is to predict."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from recpatch.config.schema.base import ImportPath, PositiveFloat, PositiveInt, Section, Text


class LabelledTaskConfig(Section):
    column: Text
    weight: PositiveFloat = 1.0
    loss: ImportPath | None = None
    missing: Literal["error", "skip"] = "error"


class BinaryTaskConfig(LabelledTaskConfig):
    type: Literal["binary"]
    at_least: float | None = None
    positive: Text | bool | float | None = None
    group_by: Text | None = None

    @model_validator(mode="after")
    def _one_way_to_tell(self) -> Self:
        if self.at_least is not None and self.positive is not None:
            raise ValueError("a task takes at_least or positive, not both")
        return self

    def metrics(self) -> dict[str, int]:
        """Those that say which model is better, each with 1 if more is."""
        grouped = {"grouped_auc": 1} if self.group_by else {}
        return {"auc": 1, "logloss": -1, "normalized_entropy": -1, **grouped}


class RegressionTaskConfig(LabelledTaskConfig):
    type: Literal["regression"]

    def metrics(self) -> dict[str, int]:
        return {"rmse": -1, "mae": -1}


class RetrievalTaskConfig(Section):
    """Find each row's `item`, an id feature, among all of its vocabulary."""

    type: Literal["retrieval"]
    item: Text
    k: list[PositiveInt] = Field(default_factory=lambda: [10], min_length=1)
    mask_seen: bool = False

    def metrics(self) -> dict[str, int]:
        return {f"{name}@{k}": 1 for k in self.k for name in ("hr", "ndcg")} | {"mrr": 1}


TaskConfig = Annotated[
    BinaryTaskConfig | RegressionTaskConfig | RetrievalTaskConfig, Field(discriminator="type")
]
