"""Arrow columns to raw rows: id codes, numbers and labels, before anything is fitted."""

from functools import partial

import numpy as np

from recpatch.config.features import BinaryTaskConfig, TaskConfig
from recpatch.config.schema import Config
from recpatch.data.ids import id_codes, split_ids
from recpatch.data.numbers import read_binary_labels, read_labels, read_numbers
from recpatch.data.rows import Bags, Rows
from recpatch.data.source import Chunk


def single_id_features(config: Config) -> list[str]:
    """The columns of the `ids` matrix. Every other id feature has bags of its own."""
    return [name for name, feature in config.id_features.items() if not feature.separator]


def grouped_tasks(config: Config) -> dict[str, str]:
    """The columns of the `groups` matrix: each task that has `group_by`, and that column."""
    tasks = config.tasks.items()
    return {n: t.group_by for n, t in tasks if isinstance(t, BinaryTaskConfig) and t.group_by}


def parse(config: Config, chunk: Chunk) -> Rows:
    count = len(next(iter(chunk.columns.values())))

    def matrix(columns: list[np.ndarray], dtype: type) -> np.ndarray:
        return np.stack(columns, axis=1, dtype=dtype) if columns else np.empty((count, 0), dtype)

    ids = [
        chunk.read(config.features[name].column, id_codes) for name in single_id_features(config)
    ]
    numbers = [chunk.read(f.column, read_numbers) for f in config.number_features.values()]
    groups = [chunk.read(column, id_codes) for column in grouped_tasks(config).values()]
    matrices = {
        "ids": matrix(ids, np.int64),
        "numbers": matrix(numbers, np.float64),
        "labels": matrix([_labels(task, chunk) for task in config.tasks.values()], np.float32),
        "groups": matrix(groups, np.int64),
    }
    bags = {
        name: Bags.from_lengths(*chunk.read(f.column, partial(split_ids, separator=f.separator)))
        for name, f in config.id_features.items()
        if f.separator
    }
    return Rows(matrices, bags)


def _labels(task: TaskConfig, chunk: Chunk) -> np.ndarray:
    if isinstance(task, BinaryTaskConfig):
        return chunk.read(task.column, partial(read_binary_labels, at_least=task.at_least))
    return chunk.read(task.column, read_labels)
