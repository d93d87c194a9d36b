"""Arrow columns to raw rows: id codes, numbers and labels, before anything is fitted."""

from functools import partial

import numpy as np
import pyarrow as pa

from recpatch.config.features import SequenceFeature
from recpatch.config.schema import Config
from recpatch.config.tasks import BinaryTaskConfig, LabelledTaskConfig
from recpatch.data.bad_value import refuse_where
from recpatch.data.ids import id_codes, split_ids
from recpatch.data.numbers import read_binary_labels, read_numbers
from recpatch.data.rows import Bags, Rows
from recpatch.data.source import Chunk
from recpatch.data.times import read_times


def parse(config: Config, chunk: Chunk) -> Rows:
    count = len(next(iter(chunk.columns.values())))

    def matrix(columns: list[np.ndarray], dtype: type) -> np.ndarray:
        return np.stack(columns, axis=1, dtype=dtype) if columns else np.empty((count, 0), dtype)

    ids = [
        chunk.read(config.id_features[name].column, id_codes) for name in config.single_id_features
    ]
    numbers = [chunk.read(f.column, read_numbers) for f in config.number_features.values()]
    labels = [chunk.read(t.column, partial(_labels, t)) for t in config.labelled_tasks.values()]
    groups = [chunk.read(column, id_codes) for column in config.grouped_tasks.values()]
    matrices = {
        "ids": matrix(ids, np.int64),
        "numbers": matrix(numbers, np.float64),
        "labels": matrix(labels, np.float32),
        "groups": matrix(groups, np.int64),
    }
    if history := config.data.history:
        matrices["users"] = chunk.read(history.user, id_codes)[:, None]
        times = chunk.read(history.time, _required_times) if history.time else np.zeros(count)
        matrices["times"] = times[:, None]

    def bags_of(column: str, separator: str) -> Bags:
        return Bags.from_lengths(*chunk.read(column, partial(split_ids, separator=separator)))

    bags = {n: bags_of(f.column, f.separator) for n, f in config.id_features.items() if f.separator}
    for name, feature in config.sequence_features.items():
        if isinstance(feature, SequenceFeature):
            whole = bags_of(feature.column, feature.separator)
            bags[name] = Bags.between(
                whole.values, whole.offsets[:-1], whole.offsets[1:], feature.max_length
            )
    return Rows(matrices, bags)


def _labels(task: LabelledTaskConfig, column: pa.Array) -> np.ndarray:
    is_binary = isinstance(task, BinaryTaskConfig)
    labels = (
        read_binary_labels(column, getattr(task, "at_least", None))
        if is_binary
        else read_numbers(column)
    )
    if task.missing == "error":
        refuse_where(
            np.isnan(labels), column, "is no label; to allow that, give the task missing: skip"
        )
    return labels


def _required_times(column: pa.Array) -> np.ndarray:
    times = read_times(column)
    refuse_where(np.isnan(times), column, "is no time, and the row needs one to find its place")
    return times
