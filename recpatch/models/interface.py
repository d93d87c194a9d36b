"""A model is built as `Model(spec, **options)` and maps `ModelInputs` to a value for each task."""

from dataclasses import dataclass, field

import torch

from recpatch.distributed.rank_group import RankGroup


@dataclass(frozen=True)
class TaskSpec:
    type: str
    # Of the training labels.
    mean: float
    std: float


@dataclass(frozen=True)
class SequenceSpec:
    # The id feature whose table it shares.
    of: str
    max_length: int


@dataclass(frozen=True)
class ModelSpec:
    # The width of each id or sequence feature, with the class's `extra_columns` if it has that.
    embedding_dims: dict[str, int]
    # The feature that each column of the numbers belongs to.
    numbers: list[str]
    tasks: dict[str, TaskSpec]
    sequences: dict[str, SequenceSpec] = field(default_factory=dict)
    # The id features that share a sequence's table, and so are looked up without pooling.
    unpooled: tuple[str, ...] = ()
    # The `group` for layers of recpatch.parallel. Each rank has its own rows.
    group: RankGroup = field(default_factory=lambda: RankGroup(alone=True))
    # A retrieval task's id feature, and the size of its vocabulary.
    item: str = ""
    item_count: int = 0
    # The width of a feature that has no `dim` of its own.
    usual_dim: int = 0


@dataclass(frozen=True)
class Sequence:
    # [rows, max_length, width], oldest first, with zeros after the end.
    values: torch.Tensor
    # [rows, max_length], true up to the end.
    mask: torch.Tensor


@dataclass(frozen=True)
class ModelInputs:
    # For each feature of the spec, in its order, [rows, width]. A sequence has its mean here.
    embeddings: dict[str, torch.Tensor]
    # [rows, number features]
    numbers: torch.Tensor
    sequences: dict[str, Sequence] = field(default_factory=dict)
    # True if the one row here only stands in for none, and must stay out of any statistics.
    is_filler: bool = False
