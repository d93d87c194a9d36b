"""A model is built as `Model(spec, **options)` and maps `ModelInputs` to a value for each task."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class TaskSpec:
    type: str
    # Of the training labels.
    mean: float
    std: float


@dataclass(frozen=True)
class ModelSpec:
    # The width of each id feature's vector, with the class's `extra_columns` if it has that.
    embedding_dims: dict[str, int]
    numbers: list[str]
    tasks: dict[str, TaskSpec]


@dataclass(frozen=True)
class ModelInputs:
    # For each id feature, [rows, width], in the order of the spec.
    embeddings: dict[str, torch.Tensor]
    # [rows, number features]
    numbers: torch.Tensor
