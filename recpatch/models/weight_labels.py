"""Label what each row and column of a weight stands for.

A warm start matches weights by these labels, so they survive a change of features or tasks.
"""

from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from typing import Any

from torch import nn

from recpatch.models.interface import ModelSpec, TaskSpec

# A label for each position along an axis. A feature's name stands for the rows of its table.
Labels = Sequence[Hashable]


def label_tensors(module: Any, **tensors: dict[int, Labels]) -> None:
    """Give the labels, by axis, of each of a module's tensors."""
    module.recpatch_axes = tensors


def label_linear(layer: nn.Module, inputs: Labels | None, outputs: Labels | None = None) -> None:
    bias = {} if outputs is None else {0: outputs}
    weight = bias if inputs is None else {**bias, 1: inputs}
    label_tensors(layer, weight=weight, bias=bias)


def labelled_axes(root: nn.Module, prefix: str) -> dict[str, dict[int, Labels]]:
    """Return the labels of all tensors below `root`, by their keys in its state dict."""
    return {
        f"{prefix}{path}.{name}": axes
        for path, module in root.named_modules()
        for name, axes in getattr(module, "recpatch_axes", {}).items()
    }


def own_tables(model: nn.Module) -> dict[str, str]:
    """Return the key and the feature of each table that the dense model holds itself."""
    row_labels = {key: axes.get(0) for key, axes in labelled_axes(model, "").items()}
    return {key: feature for key, feature in row_labels.items() if isinstance(feature, str)}


def vector_labels(name: Hashable, width: int) -> list[Hashable]:
    return [(name, width, index) for index in range(width)]


def number_labels(spec: ModelSpec, among: Collection[str] | None = None) -> list[Hashable]:
    widths = Counter(name for name in spec.numbers if among is None or name in among)
    return [label for name, width in widths.items() for label in vector_labels(name, width)]


def feature_labels(spec: ModelSpec, among: Collection[str] | None = None) -> list[Hashable]:
    """Label the concatenated embeddings, followed by the numbers."""
    labels = []
    for name, dim in spec.embedding_dims.items():
        if among is None or name in among:
            labels += vector_labels(name, dim)
    return labels + number_labels(spec, among)


def output_labels(tasks: dict[str, TaskSpec]) -> list[Hashable]:
    """Label the concatenated outputs of all tasks."""
    labels: list[Hashable] = []
    for name, task in tasks.items():
        if task.classes:
            labels += [(name, task.type, label) for label in task.classes]
        else:
            labels += vector_labels((name, task.type), task.width)
    return labels
