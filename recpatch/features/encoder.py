"""Fit the features on the training rows, and turn parsed rows into a model's input."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64

from recpatch.config.layout import Layout, columns_of
from recpatch.config.schema.tasks import ClassLabel, PointwiseOptions
from recpatch.features.array_files import map_arrays, save_arrays
from recpatch.features.base import Fitted, FittedFeature, SparseFeature, dense_features, table_owner
from recpatch.features.catalogue import Catalogue
from recpatch.features.events import by_feature
from recpatch.features.packed import DictionaryMatrix
from recpatch.features.profile import Profile
from recpatch.features.rows import (
    ONLY_PARSED,
    Rows,
    counted_values,
)
from recpatch.features.statistics import IdCounts
from recpatch.read.ids import MISSING

_BLOCK_IDS = 2**20
_STORABLE_TYPES = ("float32", "float64", "int8", "uint8", "int64")
# The encoder stores arrays of its own under these, so no feature type may.
_RESERVED_NAMES = ("mean", "std", "spellings", "spelling_ends")
# The key of some training rows' raw columns, which an ONNX export is checked on. No bundle has it.
RAW_SAMPLE = "raw_sample"
# The number of rows that training learns from.
TRAINING_SIZES = "training_sizes"


class _ColumnGroup(NamedTuple):
    """Neighbouring columns of a matrix that one call of `feature.encode` converts."""

    name: str
    feature: FittedFeature
    columns: slice | int
    fitted: Fitted


class Encoder:
    """A config with what its features have fitted. Training, prediction and bundles all use it.

    The keys of `fitted` are a stored format. A feature's arrays are under `ARRAY/FEATURE`, and the
    moments of the matrices `numbers` and `labels` under `mean/MATRIX` and `std/MATRIX`. `classes`
    is JSON with each multiclass task's `labels`, and their `counts` in the training rows.
    """

    def __init__(self, layout: Layout, fitted: dict[str, np.ndarray]) -> None:
        self.layout = layout
        self.fitted = fitted
        self._by_feature: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
        for key, array in fitted.items():
            array_name, _, feature = key.partition("/")
            if feature and array_name not in _RESERVED_NAMES:
                self._by_feature[feature][array_name] = array
        self._item_features = []
        if layout.retrieval and layout.samples_negatives:
            self._item_features = [layout.retrieval.item, *layout.item_readers]
        # By older encoder and feature, the new id of each old one. The last is for MISSING.
        self._new_ids: dict[tuple[Encoder, str], np.ndarray] = {}
        self._id_groups = self._group_id_columns()
        self._dense_features, self._number_slices = dense_features(layout), _number_slices(layout)
        self._number_groups = list(map(self._number_group, _encoding_groups(self._dense_features)))

    @classmethod
    def fit(
        cls,
        layout: Layout,
        training_rows: Iterable[Rows],
        profile: Profile,
        older: "Encoder | None" = None,
        classes: Mapping[str, list[ClassLabel]] | None = None,
        new_counts: Callable[[], IdCounts] = IdCounts,
    ) -> "Encoder":
        """Fit all features in one pass over the training rows, whose `profile` this is.

        `older` is the encoder of a warm start's run. `classes` are those of each task that has any.
        """
        classes = classes or {}
        class_counts = {name: np.zeros(len(labels), np.int64) for name, labels in classes.items()}
        features = _fitted_features(layout)
        summaries: dict[str, Any] = dict.fromkeys(features)
        with_vocabulary = [
            name
            for name in layout.features
            if name not in layout.dense_features and layout.table_owner(name).lookup == "vocabulary"
        ]
        row_count = 0
        needs_rows = with_vocabulary or classes or any(map(_observes, features.values()))
        if not (needs_rows or layout.model.trains_on_windows):
            row_count, training_rows = profile.rows, ()
        for rows in training_rows:
            if layout.model.trains_on_windows and not layout.hides_ties:
                row_count += int(np.count_nonzero(np.diff(rows.matrices["spans"])))
            else:
                row_count += len(rows)
            counted = counted_values(layout, rows) if with_vocabulary else {}
            for name in filter(counted.__contains__, with_vocabulary):
                codes, counts = counted[name]
                owner, is_present = layout.table_of(name), codes != MISSING
                summaries[owner] = summaries[owner] or new_counts()
                summaries[owner].add_counts(codes[is_present], counts[is_present])
            for name, values in _observed_values(layout, rows):
                owner = layout.table_of(name)
                summaries[owner] = features[owner].observe(summaries[owner], values)
            for name, counts in class_counts.items():
                positions = rows.matrices["labels"][:, layout.label_columns.index(name)]
                np.add.at(counts, positions[~np.isnan(positions)].astype(np.int64), 1)

        fitted = {TRAINING_SIZES: np.array([row_count], np.int64)}
        for name, feature in features.items():
            arrays = feature.fit(summaries[name])
            _check_storable(layout, name, arrays)
            if older and name in older.layout.features:
                arrays = feature.inherit(arrays, older.layout.features[name], older.fitted_of(name))
            fitted |= {f"{array_name}/{name}": array for array_name, array in arrays.items()}
        for matrix in ("numbers", "labels"):
            moments = profile.matrix_moments(matrix)
            fitted |= {f"mean/{matrix}": moments.mean.copy(), f"std/{matrix}": moments.std}
        if classes:
            by_task = {
                name: {"labels": labels, "counts": class_counts[name].tolist()}
                for name, labels in classes.items()
            }
            fitted["classes"] = np.frombuffer(json.dumps(by_task).encode(), np.uint8)
        if older:
            _keep_number_scaling(layout, fitted, older)
        return cls(layout, fitted)

    @classmethod
    def load(cls, layout: Layout, path: Path) -> "Encoder":
        return cls(layout, map_arrays(path))

    def save(self, path: Path) -> None:
        save_arrays(path, self.fitted)

    @property
    def missing_words(self) -> dict[str, list[str]]:
        """By column, the words that training took for a missing value."""
        return json.loads(self.fitted["missing_words"].tobytes())

    @missing_words.setter
    def missing_words(self, words: dict[str, list[str]]) -> None:
        self.fitted["missing_words"] = np.frombuffer(json.dumps(words).encode(), np.uint8)

    @property
    def label_values(self) -> dict[str, list[str]]:
        """By task with a `positive`, the few values that its column had in training."""
        stored = self.fitted.get("label_values")
        return {} if stored is None else json.loads(stored.tobytes())

    @label_values.setter
    def label_values(self, values: dict[str, list[str]]) -> None:
        if values:
            self.fitted["label_values"] = np.frombuffer(json.dumps(values).encode(), np.uint8)

    @cached_property
    def tasks(self) -> dict[str, PointwiseOptions]:
        """The config's pointwise tasks, with their classes listed."""
        tasks = dict(self.layout.pointwise_tasks)
        for name in self.layout.class_tasks:
            tasks[name] = tasks[name].model_copy(update={"classes": self._classes[name]["labels"]})
        return tasks

    def class_counts(self, task: str) -> dict[ClassLabel, int]:
        """Return each class's number of training rows, in order. Other tasks have none."""
        if task not in self.layout.class_tasks:
            return {}
        return dict(zip(self._classes[task]["labels"], self._classes[task]["counts"], strict=True))

    @cached_property
    def _classes(self) -> dict[str, dict[str, list[Any]]]:
        return json.loads(self.fitted["classes"].tobytes())

    def fitted_of(self, name: str) -> Fitted:
        """Return the arrays that one feature has fitted."""
        return self._by_feature.get(name, {})

    def table_rows(self, name: str) -> int:
        """Return the number of rows of the table that a feature reads."""
        owner = self.layout.table_of(name)
        rows = table_owner(self.layout, owner).table_rows(self.fitted_of(owner))
        if not (isinstance(rows, int | np.integer) and rows >= 1):
            problem = f"table_rows must return a positive int, not {rows!r:.60}"
            raise self.layout.error(("features", owner, "type"), problem)
        return int(rows)

    @cached_property
    def catalogue(self) -> Catalogue:
        """The items of a retrieval task, or of `data.negatives`. Other models' is empty."""
        needs_items = self.layout.retrieval or self.layout.data.negatives
        if not needs_items:
            return Catalogue("", range(0))
        item = needs_items.item
        vocabulary = self.fitted_of(self.layout.table_of(item)).get("vocabulary")
        table = range(self.table_rows(item)) if vocabulary is None else vocabulary
        return Catalogue.from_fitted(item, table, self.fitted)

    def with_catalogue(self, catalogue: Catalogue) -> "Encoder":
        return Encoder(self.layout, self.fitted | catalogue.to_fitted())

    def label_moments(self, task: str) -> tuple[float, float]:
        """Return the training labels' mean and standard deviation, averaged over their columns."""
        columns = columns_of(task, self.layout.label_columns)
        mean = self.fitted["mean/labels"][columns].mean()
        std = self.fitted["std/labels"][columns].mean()
        return float(mean), float(std)

    @property
    def id_limit(self) -> int:
        """Every id in the encoded matrix "ids" is below this."""
        names = self.layout.single_id_features
        if any(self.layout.table_owner(name).lookup == "zch" for name in names):
            return 2**63
        return max([len(self.catalogue), *map(self.table_rows, names)])

    def encode(self, parsed: Rows, stay_packed: bool = False) -> Rows:
        """An id that is missing, or not in its vocabulary, comes out as MISSING."""
        ids, numbers = parsed.matrices["ids"], parsed.matrices["numbers"]
        if isinstance(ids, DictionaryMatrix) and isinstance(numbers, DictionaryMatrix):
            ids, numbers = self._encode_dictionaries(ids, numbers)
            if not stay_packed:
                ids, numbers = ids[:], numbers[:]
        else:
            ids, numbers = self._encode_plain(ids, numbers)
        matrices = {**parsed.matrices, "ids": ids, "numbers": numbers}
        for name in ONLY_PARSED:
            matrices.pop(name, None)
        bags = {
            name: replace(bags, values=self.encode_ids(name, bags.values))
            for name, bags in parsed.bags.items()
        }
        return Rows(matrices, bags)

    def encode_by_feature(self, parsed: Rows, names: list[str]) -> Rows:
        """Encode only these features, each into a matrix or bags of its name."""
        layout = self.layout
        if not set(names) <= set(layout.single_id_features):
            return by_feature(layout, self.encode(parsed), names)
        codes = by_feature(layout, parsed, names).matrices
        return Rows({name: self.encode_ids(name, codes[name]) for name in names}, {})

    def encode_ids(self, name: str, codes: np.ndarray) -> np.ndarray:
        """Like `look_up`, but under a sampled softmax an item is its position in the catalogue."""
        if name in self._item_features:
            return self.catalogue.positions(codes)
        return self.table_ids(name, codes)

    def decode_ids(self, name: str, ids: np.ndarray) -> np.ndarray | None:
        """Undo `encode_ids`. Returns None where that cannot be done, as after hashing."""
        if (codes := self.codes_of_ids(name)) is None:
            return ids if self.layout.table_owner(name).lookup in ("zch", "size") else None
        is_known, decoded = ids != MISSING, np.full(ids.shape, MISSING)
        decoded[is_known] = codes[ids[is_known]]
        return decoded

    def codes_of_ids(self, name: str) -> np.ndarray | None:
        """Return the code of each id, if the ids are positions in a list of codes."""
        if name in self._item_features:
            return self._item_codes
        if self.layout.table_owner(name).lookup == "vocabulary":
            return self.fitted_of(self.layout.table_of(name))["vocabulary"]
        return None

    @cached_property
    def _item_codes(self) -> np.ndarray:
        return self.catalogue.codes

    def reencoded(self, older: "Encoder", features: Rows) -> Rows:
        """Encode anew what an older run has encoded by feature. Leave out what cannot be kept."""
        matrices, bags = {}, {}
        for name, values in features.matrices.items():
            if (kept := self._reencoded(older, name, values)) is not None:
                matrices[name] = kept
        for name, old in features.bags.items():
            if (kept := self._reencoded(older, name, old.values)) is not None:
                bags[name] = replace(old, values=kept)
        return Rows(matrices, bags)

    def _reencoded(self, older: "Encoder", name: str, values: np.ndarray) -> np.ndarray | None:
        layout, old_layout = self.layout, older.layout
        if name not in old_layout.features:
            return None
        if dense := layout.dense_features.get(name):
            is_same = dense.is_like(old_layout.features[name])
            return values if is_same and values.shape[1:] == (dense.width,) else None
        feature, old = layout.sparse_features.get(name), old_layout.sparse_features.get(name)
        if not (feature and old and feature.is_like(old)):
            return None
        if (feature.has_bags, feature.has_weights) != (old.has_bags, old.has_weights):
            return None
        if (codes := older.codes_of_ids(name)) is not None:
            if (older, name) not in self._new_ids:
                blocks = np.array_split(np.append(codes, MISSING), 1 + len(codes) // _BLOCK_IDS)
                ids = [self.encode_ids(name, block) for block in blocks]
                self._new_ids[older, name] = np.concatenate(ids)
            return self._new_ids[older, name][np.maximum(values, -1)]
        if (codes := older.decode_ids(name, values)) is not None:
            return self.encode_ids(name, codes)
        is_same_lookup = layout.table_owner(name).lookup == old_layout.table_owner(name).lookup
        return (
            values if is_same_lookup and self.table_rows(name) == older.table_rows(name) else None
        )

    def table_ids(self, name: str, codes: np.ndarray) -> np.ndarray:
        """Like `look_up`, but an id outside a `size` is unknown, where parsing would refuse it."""
        rows = self.look_up(name, codes)
        if self.layout.table_owner(name).lookup != "size":
            return rows
        return np.where((rows >= 0) & (rows < self.table_rows(name)), rows, MISSING)

    def look_up(self, name: str, codes: np.ndarray) -> np.ndarray:
        """Return the row of a feature's table for each code."""
        owner = self.layout.table_of(name)
        return table_owner(self.layout, owner).encode(codes, self.fitted_of(owner))

    def count_unseen(
        self, training: Profile, name: str, codes: np.ndarray, counts: np.ndarray
    ) -> float | None:
        """Count a feature's codes that its vocabulary lacks, or else that training lacked."""
        if self.layout.table_owner(name).lookup == "vocabulary":
            return int(counts[self.look_up(name, codes) == MISSING].sum())
        sample = training.id_sample(self.layout.table_of(name))
        return sample.count_unseen(codes, counts) if sample else None

    def _encode_dictionaries(
        self, ids: DictionaryMatrix, numbers: DictionaryMatrix
    ) -> tuple[np.ndarray, np.ndarray]:
        layout, of_ids, of_numbers = self.layout, [], []
        for name, codes in zip(layout.single_id_features, ids.dictionaries, strict=True):
            if name in self._item_features:
                of_ids.append(self.encode_ids(name, codes[:, 0]))
            else:
                of_ids.append(self._encode_group(self._id_group([name], 0), codes[:, 0]))
        for name, values in zip(layout.dense_features, numbers.dictionaries, strict=True):
            of_numbers.append(self._encode_group(self._number_group([name]), values))
        numbers = numbers.with_dictionaries(of_numbers, np.float32)
        np.nan_to_num(numbers.values, copy=False)
        return ids.with_dictionaries(of_ids, np.int64).as_matrix(), numbers.as_matrix()

    def _encode_plain(self, codes: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        ids, numbers = np.empty(codes.shape, np.int64), np.empty(values.shape, np.float32)
        for group in self._id_groups:
            ids[:, group.columns] = self._encode_group(group, codes[:, group.columns])
        for name in self._item_features:
            if name in self.layout.single_id_features:
                column = self.layout.single_id_features.index(name)
                ids[:, column] = self.encode_ids(name, codes[:, column])
        for group in self._number_groups:
            numbers[:, group.columns] = self._encode_group(group, values[:, group.columns])
        np.copyto(numbers, 0, where=np.isnan(numbers))  # `nan_to_num` takes long for a few.
        return ids, np.nan_to_num(numbers) if np.count_nonzero(np.isinf(numbers)) else numbers

    def _encode_group(self, group: _ColumnGroup, values: np.ndarray) -> np.ndarray:
        name, feature, _, fitted = group
        encoded = feature.encode(values, fitted)
        if np.shape(encoded) != values.shape:
            problem = f"encode must keep the shape {list(values.shape)} of its input"
            raise self.layout.error(("features", name, "type"), problem)
        if isinstance(feature, SparseFeature) and feature.lookup == "computed":
            self._check_table_rows(name, encoded)
        return np.asarray(encoded)

    def _check_table_rows(self, name: str, rows: np.ndarray) -> None:
        """The kernels would silently read row 0 for a row number outside the table."""
        count = self.table_rows(name)
        outside = rows[(rows != MISSING) & ((rows < 0) | (rows >= count) | (rows % 1 != 0))]
        if len(outside):
            problem = f"encode gave {outside[0]}, which is not a row number from 0 to {count - 1}"
            raise self.layout.error(("features", name, "type"), problem)

    def _group_id_columns(self) -> list[_ColumnGroup]:
        layout = self.layout
        owners = {name: table_owner(layout, name) for name in layout.single_id_features}
        groups, first = [], 0
        for names in _encoding_groups(owners):
            groups.append(self._id_group(names, first))
            first += len(names)
        return groups

    def _id_group(self, names: list[str], first: int) -> _ColumnGroup:
        columns = slice(first, first + len(names)) if len(names) > 1 else first
        fitted = self.fitted_of(self.layout.table_of(names[0]))
        return _ColumnGroup(names[0], table_owner(self.layout, names[0]), columns, fitted)

    def _number_group(self, names: list[str]) -> _ColumnGroup:
        slices = self._number_slices
        columns = slice(slices[names[0]].start, slices[names[-1]].stop)
        moments = {key: self.fitted[f"{key}/numbers"][columns] for key in ("mean", "std")}
        fitted = {**self.fitted_of(names[0]), **moments}
        return _ColumnGroup(names[0], self._dense_features[names[0]], columns, fitted)


@dataclass(frozen=True)
class EncoderWarmStart:
    """An older run's encoder and serving context, from which a new one inherits."""

    # Tells apart the caches of runs that start from different ones.
    key: str
    encoder: Encoder
    # The arrays of the context's file. There are none if the checkpoint is not in its run.
    context: dict[str, np.ndarray]
    # Whether they are the run's own, which hold all that it inherited when it began.
    is_resumed: bool = False

    @classmethod
    def of(
        cls, encoder: Encoder, context: dict[str, np.ndarray] | None = None
    ) -> "EncoderWarmStart":
        digest = xxh3_64(encoder.layout.resolved.model_dump_json(include={"features"}).encode())
        context = context or {}
        for name, values in (*sorted(encoder.fitted.items()), *sorted(context.items())):
            digest.update(name.encode())
            digest.update(np.ascontiguousarray(values).ravel().data)
        return cls(digest.hexdigest(), encoder, context)


def _observes(feature: FittedFeature) -> bool:
    return type(feature).observe is not FittedFeature.observe


def _observed_values(layout: Layout, rows: Rows) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the values of the features whose type looks at them. Unpacking others is a waste."""
    features = _fitted_features(layout)

    def observes(name: str) -> bool:
        return _observes(features[layout.table_of(name)])

    for column, name in enumerate(layout.single_id_features):
        if observes(name):
            codes = rows.matrices["ids"][:, column]
            yield name, codes[codes != MISSING]
    for name, bags in rows.bags.items():
        if observes(name):
            yield name, bags.values[bags.values != MISSING]
    for name, columns in _number_slices(layout).items():
        if observes(name):
            yield name, rows.matrices["numbers"][:, columns]


def _fitted_features(layout: Layout) -> dict[str, FittedFeature]:
    """One that shares a table is left out, since the table's owner is fitted on its ids too."""
    owners = [name for name, f in layout.sparse_features.items() if not f.shared_table]
    return {**{name: table_owner(layout, name) for name in owners}, **dense_features(layout)}


def _number_slices(layout: Layout) -> dict[str, slice]:
    slices, first = {}, 0
    for name, feature in layout.dense_features.items():
        slices[name] = slice(first, first + feature.width)
        first += feature.width
    return slices


def _encoding_groups(features: Mapping[str, FittedFeature]) -> list[list[str]]:
    def key(name: str) -> object:
        group = features[name].encoding_group
        return name if group is None else (features[name].type, group)

    return [list(names) for _, names in groupby(features, key)]


def _keep_number_scaling(layout: Layout, fitted: dict[str, np.ndarray], older: Encoder) -> None:
    """The old weights expect numbers that are standardized as they were."""
    old_slices = _number_slices(older.layout)
    for name, new in _number_slices(layout).items():
        feature, old_feature = layout.dense_features[name], older.layout.dense_features.get(name)
        if old_feature and old_feature.width == feature.width and feature.parses_like(old_feature):
            for key in ("mean/numbers", "std/numbers"):
                fitted[key][new] = older.fitted[key][old_slices[name]]


def _check_storable(layout: Layout, name: str, arrays: Fitted) -> None:
    path = "features", name, "type"
    if not isinstance(arrays, Mapping):
        raise layout.error(path, f"fit must return a dict of arrays, not {type(arrays).__name__}")
    for array_name, array in arrays.items():
        if array_name in _RESERVED_NAMES or "/" in array_name:
            raise layout.error(
                path, f"fit cannot name an array {array_name!r}; choose another name"
            )
        if not isinstance(array, np.ndarray) or array.dtype.name not in _STORABLE_TYPES:
            problem = f"fit's {array_name!r} must be a NumPy array of {', '.join(_STORABLE_TYPES)}"
            raise layout.error(path, problem)
