"""`data`: where the rows are."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from recpatch.config.section import ConfigMistake, Section, Share, Text


class Split(Section):
    """Hold out rows of `data.train`: shares of them by their number, or each user's last two."""

    by: Literal["row", "last"] = "row"
    eval: Share = 0.0
    test: Share = 0.0

    def makes(self, name: str) -> bool:
        return self.by == "last" or bool(getattr(self, name))

    @model_validator(mode="after")
    def _leaves_training_rows(self) -> Self:
        if self.eval + self.test >= 1:
            raise ValueError("eval and test must add up to less than 1")
        if self.by == "last" and (self.eval or self.test):
            raise ValueError("a split by last holds out two rows of each user, and takes no shares")
        return self


class History(Section):
    """The columns that put each user's rows in order. Without `time`, the files' order does."""

    user: Text
    time: Text | None = None


class Join(Section):
    """A side table, whose columns are looked up by `key`."""

    path: Text
    key: Text


class DataConfig(Section):
    root: Text = "."
    train: Text
    eval: Text | None = None
    test: Text | None = None
    split: Split = Split()
    join: list[Join] = Field(default_factory=list)
    history: History | None = None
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
            if getattr(self, name) and self.split.makes(name):
                raise ConfigMistake(
                    (name,), f"data.split also makes the {name} set; leave one of them out"
                )
        return self

    def paths(self) -> dict[str, str]:
        """The path of each set that has one of its own."""
        paths = {"train": self.train, "eval": self.eval, "test": self.test}
        return {name: path for name, path in paths.items() if path}
