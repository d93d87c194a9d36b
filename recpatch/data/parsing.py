"""Arrow columns to raw rows: id codes, numbers and labels, before anything is fitted."""

from functools import partial

import numpy as np
import pyarrow as pa

from recpatch.config.features import (
    BucketFeature,
    IdFeature,
    NumberFeature,
    SequenceFeature,
    TimeFeature,
)
from recpatch.config.schema import Config
from recpatch.config.tasks import BinaryTaskConfig, LabelledTaskConfig
from recpatch.data.bad_value import refuse_where
from recpatch.data.ids import MISSING, crossed, id_codes
from recpatch.data.lists import read_lists
from recpatch.data.numbers import read_binary_labels, read_numbers, read_vectors
from recpatch.data.reading.chunk import Chunk
from recpatch.data.rows import Bags, Rows
from recpatch.data.times import read_times


def parse(config: Config, chunk: Chunk) -> Rows:
    data, count = config.data, len(chunk)

    def matrix(columns: list[np.ndarray], dtype: type) -> np.ndarray:
        return np.column_stack([np.empty((count, 0), dtype), *columns]).astype(dtype, copy=False)

    def times(column: str | None) -> np.ndarray:
        read = partial(_required_times, data.day_first)
        return (chunk.read(column, read) if column else np.zeros(count))[:, None]

    tasks = config.labelled_tasks.values()
    labels = [
        np.ones(count) if data.negatives else chunk.read(t.column, partial(_labels, t))
        for t in tasks
    ]
    matrices = {
        "ids": matrix(
            [_single_ids(config, name, chunk) for name in config.single_id_features], np.int64
        ),
        "numbers": matrix(
            [chunk.read(f.column, partial(_numbers, f)) for f in config.number_features.values()],
            np.float64,
        ),
        "labels": matrix(labels, np.float32),
        "groups": matrix(
            [chunk.read(c, id_codes) for c in config.grouped_tasks.values()], np.int64
        ),
    }
    if data.sample_weight:
        matrices["sample_weights"] = chunk.read(data.sample_weight, _sample_weights)
    if data.history:
        matrices |= {
            "users": chunk.read(data.history.user, id_codes)[:, None],
            "times": times(data.history.time),
        }
    if data.split.column:
        matrices["split_times"] = times(data.split.column)
    bags = {
        name: _bags(config, name, feature, chunk)
        for name, feature in config.features.items()
        if isinstance(feature, SequenceFeature)
        or (isinstance(feature, IdFeature) and feature.has_bags)
    }
    return Rows(matrices, bags)


def _single_ids(config: Config, name: str, chunk: Chunk) -> np.ndarray:
    feature = config.id_features[name]
    if isinstance(feature, BucketFeature):
        # The number's bits, until the buckets are known. Adding 0 keeps -0.0 from being MISSING.
        numbers = chunk.read(feature.column, read_numbers) + 0.0
        return np.where(np.isnan(numbers), MISSING, numbers.view(np.int64))
    if isinstance(feature, TimeFeature):
        read = partial(read_times, day_first=config.data.day_first, local=True)
        seconds = chunk.read(feature.column, read)
        hours = (np.nan_to_num(seconds) // 3600).astype(np.int64)
        parts = hours % 24 if feature.part == "hour" else (hours // 24 + 3) % 7  # From Monday.
        return np.where(np.isnan(seconds), MISSING, parts)
    if feature.cross:
        return crossed([chunk.read(column, id_codes) for column in feature.cross])
    return chunk.read(feature.column, partial(_codes, config, name))


def _codes(config: Config, name: str, column: pa.Array) -> np.ndarray:
    codes, size = id_codes(column), getattr(config.id_features[config.table_of(name)], "size", None)
    if size:
        problem = f"is not a row number from 0 to {size - 1}"
        refuse_where((codes != MISSING) & ((codes < 0) | (codes >= size)), column, problem)
    return codes


def _bags(config: Config, name: str, feature: IdFeature | SequenceFeature, chunk: Chunk) -> Bags:
    read_ids = partial(
        read_lists, separator=feature.separator, convert=partial(_codes, config, name)
    )
    if isinstance(feature, SequenceFeature):
        whole = Bags.from_lengths(*chunk.read(feature.column, read_ids))
        return Bags.between(whole.values, whole.offsets[:-1], whole.offsets[1:], feature.max_length)
    if feature.separator or feature.is_list:
        lengths, codes = chunk.read(feature.column, read_ids)
    else:
        lengths, codes = np.ones(len(chunk), np.int64), _single_ids(config, name, chunk)
    weights = (
        chunk.read(feature.weights, partial(_id_weights, feature, lengths, codes))
        if feature.weights
        else None
    )
    return Bags.from_lengths(lengths, codes, weights)


def _id_weights(
    feature: IdFeature, lengths: np.ndarray, codes: np.ndarray, column: pa.Array
) -> np.ndarray:
    problem = f"does not give one weight for each id of {feature.column!r}"
    if feature.separator or feature.is_list:
        counts, weights = read_lists(column, feature.separator, read_numbers)
        refuse_where(counts != lengths, column, problem)
    else:
        weights = read_numbers(column)
    lacking = np.repeat(np.arange(len(lengths)), lengths)[np.isnan(weights) & (codes != MISSING)]
    refuse_where(np.isin(np.arange(len(lengths)), lacking), column, problem)
    return np.nan_to_num(weights).astype(np.float32)


def _numbers(feature: NumberFeature, column: pa.Array) -> np.ndarray:
    """[rows, the feature's width]"""
    values = (
        read_vectors(column, feature.length, feature.separator)
        if feature.length
        else read_numbers(column)[:, None]
    )
    flags = [np.isnan(values).any(axis=1)] if feature.flag_missing else []
    return np.column_stack(
        [values if feature.fill is None else np.nan_to_num(values, nan=feature.fill), *flags]
    )


def _labels(task: LabelledTaskConfig, column: pa.Array) -> np.ndarray:
    if isinstance(task, BinaryTaskConfig):
        labels = read_binary_labels(column, task.at_least, task.positive)
    else:
        labels = read_numbers(column)
    if task.missing == "error":
        refuse_where(
            np.isnan(labels), column, "is no label; to allow that, give the task missing: skip"
        )
    return labels


def _sample_weights(column: pa.Array) -> np.ndarray:
    weights = read_numbers(column)
    refuse_where(~(weights >= 0), column, "is not a weight of at least 0")
    return weights.astype(np.float32)


def _required_times(day_first: bool | None, column: pa.Array) -> np.ndarray:
    times = read_times(column, day_first)
    refuse_where(np.isnan(times), column, "is no time, and the row needs one to find its place")
    return times
