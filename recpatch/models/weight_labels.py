"""What a weight's rows and columns stand for, so that it outlives a change of features or tasks."""

from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from typing import Any

from torch import nn

from recpatch.models.interface import ModelSpec, TaskSpec

# A label for each position. A feature's name stands for the rows of its table.
Labels = Sequence[Hashable]


def label(module: Any, **tensors: dict[int, Labels]) -> None:
    module.recpatch_axes = tensors


def label_linear(layer: nn.Module, inputs: Labels | None, outputs: Labels | None = None) -> None:
    rows = {} if outputs is None else {0: outputs}
    label(layer, weight=rows if inputs is None else {**rows, 1: inputs}, bias=rows)


def labelled_axes(root: nn.Module, prefix: str) -> dict[str, dict[int, Labels]]:
    return {
        f"{prefix}{path}.{name}": axes
        for path, module in root.named_modules()
        for name, axes in getattr(module, "recpatch_axes", {}).items()
    }


def own_tables(model: nn.Module) -> dict[str, str]:
    """By key, the feature whose table a model holds itself."""
    labelled = labelled_axes(model, "").items()
    return {key: rows for key, axes in labelled if isinstance(rows := axes.get(0), str)}


def columns(name: Hashable, width: int) -> list[Hashable]:
    return [(name, width, index) for index in range(width)]


def number_columns(spec: ModelSpec, among: Collection[str] | None = None) -> list[Hashable]:
    widths = Counter(name for name in spec.numbers if among is None or name in among)
    return [column for name, width in widths.items() for column in columns(name, width)]


def feature_columns(spec: ModelSpec, among: Collection[str] | None = None) -> list[Hashable]:
    """Of the embeddings side by side, and then the numbers."""
    dims = {n: dim for n, dim in spec.embedding_dims.items() if among is None or n in among}
    embedded = [column for name, dim in dims.items() for column in columns(name, dim)]
    return embedded + number_columns(spec, among)


def task_rows(tasks: dict[str, TaskSpec]) -> list[Hashable]:
    return [(name, task.type) for name, task in tasks.items()]
