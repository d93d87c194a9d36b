"""`data`: where the rows are."""

import codecs
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from recpatch.config.schema.base import (
    ConfigKeyError,
    Fraction,
    PositiveInt,
    Section,
    Text,
    expand_range,
)


def _known_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError(f"there is no encoding {name!r}") from None
    return codecs.lookup(name).name


def _expanded(names: list[str]) -> list[str]:
    return [name for pattern in names for name in expand_range(pattern, ("features",))]


class Format(Section):
    """Whatever is left out is detected."""

    encoding: Annotated[Text, AfterValidator(_known_encoding)] | None = None
    separator: Annotated[Text, AfterValidator(lambda text: text.replace("\\t", "\t"))] | None = None
    decimal: Literal[".", ","] | None = None
    header_line: PositiveInt | None = None
    quotes: bool | None = None
    missing: list[str] | None = None
    day_first: bool | None = None


class Files(Section):
    # The names of the columns, for text files without a header.
    columns: Annotated[list[Text], AfterValidator(_expanded)] | None = None
    format: Format = Format()


class Split(Section):
    """Hold out rows of `data.train`: by their number, by their time, or each user's last two."""

    by: Literal["row", "time", "last"] = "row"
    eval: Fraction = 0.0
    test: Fraction = 0.0
    column: Text | None = None
    eval_from: Text | float | None = None
    test_from: Text | float | None = None

    def makes(self, name: str) -> bool:
        return (
            self.by == "last"
            or bool(getattr(self, name))
            or getattr(self, f"{name}_from") is not None
        )

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        has_shares, has_dates = (
            self.eval or self.test,
            (self.eval_from, self.test_from) != (None, None),
        )
        if self.eval + self.test >= 1:
            raise ValueError("eval and test must add up to less than 1")
        if self.by == "last" and has_shares:
            raise ValueError("a split by last holds out two rows of each user, and takes no shares")
        if self.by == "time" and not (self.column and bool(has_shares) != has_dates):
            raise ValueError(
                "a split by time takes a column, and shares or else eval_from and test_from"
            )
        if self.by != "time" and (self.column or has_dates):
            raise ValueError("column, eval_from and test_from go with by: time")
        return self


class History(Section):
    """The columns that put each user's rows in order. Without `time`, the files' order does."""

    user: Text
    time: Text | None = None


class Negatives(Section):
    """For a log of clicks alone: each row is followed by copies with another item and label 0."""

    item: Text
    count: PositiveInt = Field(4, le=1000)
    features: list[Text] = Field(default_factory=list)


class Join(Files):
    """A side table, whose columns are looked up by `key`."""

    path: Text
    key: Text


class DataConfig(Files):
    root: Text = "."
    train: Text
    eval: Text | None = None
    test: Text | None = None
    split: Split = Split()
    join: list[Join] = Field(default_factory=list)
    history: History | None = None
    negatives: Negatives | None = None
    sample_weight: Text | None = None
    on_bad_row: Literal["error", "skip"] = "error"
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
                problem = f"data.split also makes the {name} set; leave one of them out"
                raise ConfigKeyError((name,), problem)
        return self

    @property
    def day_first(self) -> bool | None:
        """One answer for all files, wherever it is given."""
        given = (files.format.day_first for files in (self, *self.join))
        return next((answer for answer in given if answer is not None), None)

    def paths(self) -> dict[str, str]:
        """The path of each set that has one of its own."""
        paths = {"train": self.train, "eval": self.eval, "test": self.test}
        return {name: path for name, path in paths.items() if path}
