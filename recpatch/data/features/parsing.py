"""Arrow columns to raw rows: id codes, numbers and labels, before anything is fitted."""

from functools import partial
from typing import TypeGuard

import numpy as np
import pyarrow as pa

from recpatch.config.schema.features import (
    BucketFeature,
    IdFeature,
    NumberFeature,
    SequenceFeature,
    TimeFeature,
)
from recpatch.config.schema.root import Config
from recpatch.config.schema.tasks import BinaryTaskConfig, LabelledTaskConfig
from recpatch.data.columns.ids import MISSING, crossed, id_codes
from recpatch.data.columns.lists import read_lists
from recpatch.data.columns.numbers import read_binary_labels, read_numbers, read_vectors
from recpatch.data.columns.times import read_times
from recpatch.data.columns.validation import raise_where
from recpatch.data.features.vocabulary import RawIdCollector
from recpatch.data.io.chunk import Chunk
from recpatch.data.rows import Bags, Rows


def parse(config: Config, chunk: Chunk, spellings: RawIdCollector) -> Rows:
    data, rows = config.data, parse_features(config, chunk, spellings)

    def times(column: str | None) -> np.ndarray:
        read = partial(_required_times, data.day_first)
        return (chunk.read(column, read) if column else np.zeros(len(chunk)))[:, None]

    rows.matrices.update(parse_labels(config, chunk))
    if data.history:
        rows.matrices["users"] = chunk.read(data.history.user, id_codes)[:, None]
        rows.matrices["times"] = times(data.history.time)
    if data.split.column:
        rows.matrices["split_times"] = times(data.split.column)
    return rows


def parse_features(config: Config, chunk: Chunk, spellings: RawIdCollector | None = None) -> Rows:
    features, number_features = config.features, config.number_features.values()
    single = {name: features[name] for name in config.single_id_features}
    # For a row or two, the calls take longer than the values.
    plain = {n: f.column for n, f in single.items() if not spellings and _is_plain_id(f)}
    codes = chunk.read_together(plain.values(), id_codes)
    values = chunk.read_together((f.column for f in number_features if not f.length), read_numbers)
    ids = [
        codes[plain[name]]
        if plain.get(name) in codes
        else _single_ids(config, name, chunk, spellings)
        for name in single
    ]
    numbers = [
        _completed(f, values[f.column][:, None])
        if f.column in values and not f.length
        else chunk.read(f.column, partial(_numbers, f))
        for f in number_features
    ]
    bags = {
        name: _bags(config, name, feature, chunk, spellings)
        for name, feature in config.features.items()
        if isinstance(feature, SequenceFeature)
        or (isinstance(feature, IdFeature) and feature.has_bags)
    }
    count = len(chunk)
    return Rows(
        {"ids": _matrix(count, ids, np.int64), "numbers": _matrix(count, numbers, np.float64)}, bags
    )


def parse_labels(config: Config, chunk: Chunk) -> dict[str, np.ndarray]:
    """With whatever else only losses and metrics read."""
    data, count = config.data, len(chunk)
    labels = [
        np.ones(count) if data.negatives else chunk.read(t.column, partial(_labels, t))
        for t in config.labelled_tasks.values()
    ]
    groups = [chunk.read(column, id_codes) for column in config.grouped_tasks.values()]
    found = {
        "labels": _matrix(count, labels, np.float32),
        "groups": _matrix(count, groups, np.int64),
    }
    if data.sample_weight:
        found["sample_weights"] = chunk.read(data.sample_weight, _sample_weights)
    return found


def no_labels(config: Config, count: int) -> dict[str, np.ndarray]:
    return {
        "labels": np.zeros((count, len(config.labelled_tasks)), np.float32),
        "groups": np.zeros((count, len(config.grouped_tasks)), np.int64),
    }


def _matrix(count: int, columns: list[np.ndarray], dtype: type) -> np.ndarray:
    return np.column_stack([np.empty((count, 0), dtype), *columns]).astype(dtype, copy=False)


def _is_plain_id(feature: object) -> TypeGuard[IdFeature]:
    return isinstance(feature, IdFeature) and not (feature.cross or feature.size or feature.table)


def _single_ids(
    config: Config, name: str, chunk: Chunk, spellings: RawIdCollector | None
) -> np.ndarray:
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
    return chunk.read(feature.column, partial(_codes, config, name, spellings))


def _codes(
    config: Config, name: str, spellings: RawIdCollector | None, column: pa.Array
) -> np.ndarray:
    codes, table = id_codes(column), config.features[config.table_of(name)]
    if spellings and getattr(table, "has_vocabulary", False):
        spellings.note(config.table_of(name), codes, column)
    if size := getattr(table, "size", None):
        problem = f"is not a row number from 0 to {size - 1}"
        raise_where((codes != MISSING) & ((codes < 0) | (codes >= size)), column, problem)
    return codes


def _bags(
    config: Config,
    name: str,
    feature: IdFeature | SequenceFeature,
    chunk: Chunk,
    spellings: RawIdCollector | None,
) -> Bags:
    read_ids = partial(
        read_lists, separator=feature.separator, convert=partial(_codes, config, name, spellings)
    )
    if isinstance(feature, SequenceFeature):
        whole = Bags.from_lengths(*chunk.read(feature.column, read_ids))
        return Bags.between(whole.values, whole.offsets[:-1], whole.offsets[1:], feature.max_length)
    if feature.separator or feature.is_list:
        lengths, codes = chunk.read(feature.column, read_ids)
    else:
        lengths, codes = np.ones(len(chunk), np.int64), _single_ids(config, name, chunk, spellings)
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
        raise_where(counts != lengths, column, problem)
    else:
        weights = read_numbers(column)
    lacking = np.repeat(np.arange(len(lengths)), lengths)[np.isnan(weights) & (codes != MISSING)]
    raise_where(np.isin(np.arange(len(lengths)), lacking), column, problem)
    return np.nan_to_num(weights).astype(np.float32)


def _numbers(feature: NumberFeature, column: pa.Array) -> np.ndarray:
    """[rows, the feature's width]"""
    values = (
        read_vectors(column, feature.length, feature.separator)
        if feature.length
        else read_numbers(column)[:, None]
    )
    return _completed(feature, values)


def _completed(feature: NumberFeature, values: np.ndarray) -> np.ndarray:
    filled = values if feature.fill is None else np.nan_to_num(values, nan=feature.fill)
    return (
        np.column_stack([filled, np.isnan(values).any(axis=1)]) if feature.flag_missing else filled
    )


def _labels(task: LabelledTaskConfig, column: pa.Array) -> np.ndarray:
    if isinstance(task, BinaryTaskConfig):
        labels = read_binary_labels(column, task.at_least, task.positive)
    else:
        labels = read_numbers(column)
    if task.missing == "error":
        raise_where(
            np.isnan(labels), column, "is no label; to allow that, give the task missing: skip"
        )
    return labels


def _sample_weights(column: pa.Array) -> np.ndarray:
    weights = read_numbers(column)
    raise_where(~(weights >= 0), column, "is not a weight of at least 0")
    return weights.astype(np.float32)


def _required_times(day_first: bool | None, column: pa.Array) -> np.ndarray:
    times = read_times(column, day_first)
    raise_where(np.isnan(times), column, "is no time, and the row needs one to find its place")
    return times
