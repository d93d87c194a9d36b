"""`features`: what goes into the model."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from recpatch.config.schema.base import ConfigKeyError, PositiveInt, Section, Text
from recpatch.config.schema.data import Files

MAX_LIST_LENGTH = 100_000
_OF_THE_TABLE = (
    "hash",
    "zch",
    "size",
    "min_count",
    "dim",
    "init",
    "frozen",
    "pretrained",
    "dtype",
    "host_cache",
)


class Pretrained(Files):
    """A file with a row for each raw id. Without `vector`, all other columns make the vector."""

    path: Text
    key: Text
    vector: Text | None = None


class _WithTable(Section):
    column: Text
    dim: PositiveInt | None = Field(None, le=4096)
    init: Literal["uniform", "normal", "xavier_uniform", "xavier_normal", "zeros"] | None = None
    frozen: bool = False
    dtype: Literal["fp32", "fp16"] | None = None
    host_cache: Annotated[float, Field(gt=0, lt=1)] | None = None


class IdFeature(_WithTable):
    """Looked up by a vocabulary, unless `hash`, `zch` or `size` gives the table's rows."""

    type: Literal["id"]
    hash: PositiveInt | None = None
    zch: PositiveInt | None = None
    size: PositiveInt | None = None
    min_count: PositiveInt | None = None
    table: Text | None = None
    cross: list[Text] | None = Field(None, min_length=2)
    separator: Text | None = None
    is_list: bool = False
    weights: Text | None = None
    pooling: Literal["sum", "mean"] = "sum"
    pretrained: Pretrained | None = None
    eviction: Literal["lfu", "lru"] | None = None
    evict_every: PositiveInt | None = None
    admit_after: PositiveInt | None = None

    @property
    def has_vocabulary(self) -> bool:
        return not (self.hash or self.zch or self.size or self.table)

    @property
    def has_bags(self) -> bool:
        return bool(self.separator or self.is_list or self.weights)

    @property
    def fixed_rows(self) -> int | None:
        return self.hash or self.zch or self.size

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        clashes = {
            "hash": ("zch", "size", "min_count", "pretrained"),
            "zch": ("size", "min_count", "pretrained", "frozen"),
            "size": ("min_count", "cross"),
            "host_cache": ("frozen", "zch"),
            "table": _OF_THE_TABLE,
            "cross": ("separator", "is_list", "pretrained"),
        }
        for key, others in clashes.items():
            for other in others:
                if getattr(self, key) and getattr(self, other):
                    raise ConfigKeyError((other,), f"a feature takes {key} or {other}, not both")
        for key in ("eviction", "evict_every", "admit_after"):
            if getattr(self, key) and not self.zch:
                raise ConfigKeyError((key,), "only a zch table takes this")
        return self


class _Derived(_WithTable):
    """One row number, worked out from a value that is no id."""

    hash: ClassVar[None] = None
    zch: ClassVar[None] = None
    table: ClassVar[None] = None
    weights: ClassVar[None] = None
    pretrained: ClassVar[None] = None
    pooling: ClassVar[str] = "sum"
    has_vocabulary: ClassVar[bool] = False
    has_bags: ClassVar[bool] = False


class BucketFeature(_Derived):
    type: Literal["bucket"]
    buckets: PositiveInt = Field(16, ge=2, le=10_000)

    @property
    def fixed_rows(self) -> int:
        return self.buckets


class TimeFeature(_Derived):
    type: Literal["time"]
    part: Literal["hour", "weekday"]

    @property
    def fixed_rows(self) -> int:
        return 24 if self.part == "hour" else 7


class NumberFeature(Section):
    type: Literal["number"]
    column: Text
    transform: Literal["standardize", "log1p", "none"] = "standardize"
    # Set for a vector.
    length: PositiveInt | None = Field(None, le=MAX_LIST_LENGTH)
    separator: Text | None = None
    fill: float | None = None
    flag_missing: bool = False

    @property
    def width(self) -> int:
        return (self.length or 1) + self.flag_missing

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        if self.separator and not self.length:
            raise ConfigKeyError(("separator",), "a vector also needs its length")
        return self


class _Sequence(Section):
    """Ids in order, oldest first, in the table of the id feature `of`. The newest are kept."""

    of: Text
    max_length: PositiveInt = Field(50, le=MAX_LIST_LENGTH)


class SequenceFeature(_Sequence):
    type: Literal["sequence"]
    column: Text
    separator: Text = "|"


class HistoryFeature(_Sequence):
    """What the row's user had before it, from the rows themselves."""

    type: Literal["history"]


TableFeature = IdFeature | BucketFeature | TimeFeature
FeatureConfig = Annotated[
    TableFeature | NumberFeature | SequenceFeature | HistoryFeature, Field(discriminator="type")
]
