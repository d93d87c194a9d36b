"""The `evaluation` section: how the metrics count rows, and who the users and the items are."""

from pydantic import Field

from recpatch.config.schema.base import Section, Text


class EvaluationConfig(Section):
    weighted: bool | None = Field(
        default=None,
        description="the metrics follow `data.sample_weight`; by default each row counts once",
    )
    user: Text | None = Field(
        default=None,
        description="the column of users; by default `data.history.user`, or one named like "
        "`user_id`",
    )
    item: Text | None = Field(
        default=None,
        description="the column of items; by default that of a retrieval task, of `data.negatives` "
        "or of a history, or one named like `item_id`",
    )
