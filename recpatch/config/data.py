"""`data`: where the rows are."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from recpatch.config.section import ConfigMistake, Section, Share, Text


class RowSplit(Section):
    """Hold out rows of `data.train` by their number."""

    by: Literal["row"] = "row"
    eval: Share = 0.0
    test: Share = 0.0

    @model_validator(mode="after")
    def _leaves_training_rows(self) -> Self:
        if self.eval + self.test >= 1:
            raise ValueError("eval and test must add up to less than 1")
        return self


class Join(Section):
    """A side table, whose columns are looked up by `key`."""

    path: Text
    key: Text


class DataConfig(Section):
    root: Text = "."
    train: Text
    eval: Text | None = None
    test: Text | None = None
    split: RowSplit = RowSplit()
    join: list[Join] = Field(default_factory=list)
    cache: Text | None = None

    @model_validator(mode="before")
    @classmethod
    def _split_by_default(cls, given: Any) -> Any:
        if isinstance(given, dict) and not {"split", "eval", "test"} & set(given):
            return {**given, "split": {"eval": 0.1, "test": 0.1}}
        return given

    @model_validator(mode="after")
    def _one_source_for_each_set(self) -> Self:
        for name in ("eval", "test"):
            if getattr(self, name) and getattr(self.split, name):
                raise ConfigMistake(
                    (name,), f"data.split also makes the {name} set; set data.split.{name} to 0"
                )
        return self

    def paths(self) -> dict[str, str]:
        """The path of each set that has one of its own."""
        paths = {"train": self.train, "eval": self.eval, "test": self.test}
        return {name: path for name, path in paths.items() if path}
