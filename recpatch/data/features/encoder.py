"""What is fitted on the training rows, and how it turns raw rows into a model's input."""

import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from recpatch.config.schema.features import BucketFeature
from recpatch.config.schema.root import Config
from recpatch.data.columns.ids import MISSING, splitmix64
from recpatch.data.features.statistics import IdCounts, Moments, Quantiles
from recpatch.data.mmap_arrays import map_arrays, save_arrays
from recpatch.data.rows import Rows

# A hash takes eight passes, which should not each go to memory.
_ROWS_IN_CACHE = 2**11


class Encoder:
    """An id that is missing, or not in its vocabulary, comes out as MISSING and reads zeros."""

    def __init__(self, config: Config, fitted: dict[str, np.ndarray]) -> None:
        self.config, self.fitted = config, fitted
        self._single_ids, features = config.single_id_features, config.id_features
        sizes = [features[config.table_of(name)].hash or 0 for name in self._single_ids]
        self._hash_sizes = np.array(sizes, np.uint64)
        # By column. The flag for a missing value comes last, and stays as it is.
        self._transforms = np.array(
            [
                feature.transform if column < (feature.length or 1) else "none"
                for feature in config.number_features.values()
                for column in range(feature.width)
            ],
            str,
        )

    @classmethod
    def fit(cls, config: Config, training_rows: Iterable[Rows]) -> "Encoder":
        features = config.id_features
        counts = {name: IdCounts() for name, f in features.items() if f.has_vocabulary}
        samples = {
            name: Quantiles() for name, f in features.items() if isinstance(f, BucketFeature)
        }
        moments = {
            "numbers": Moments(len(config.number_columns)),
            "labels": Moments(len(config.labelled_tasks)),
        }
        for rows in training_rows:
            for name, codes in codes_by_feature(config, rows).items():
                if (table := config.table_of(name)) in counts:
                    counts[table].add(codes[codes != MISSING])
                elif name in samples:
                    samples[name].add(codes[codes != MISSING].view(np.float64))
            for name, summary in moments.items():
                summary.add(rows.matrices[name])
        fitted = {}
        for name, seen in counts.items():
            codes, occurrences = seen.result()
            fitted[f"vocabulary/{name}"] = codes[
                occurrences >= (getattr(features[name], "min_count", None) or 1)
            ]
        for name, sample in samples.items():
            buckets = features[name].fixed_rows or 1
            fitted[f"buckets/{name}"] = np.unique(sample.at(np.arange(1, buckets) / buckets))
        for name, summary in moments.items():
            fitted |= {f"mean/{name}": summary.mean, f"std/{name}": summary.std}
        return cls(config, fitted)

    @classmethod
    def load(cls, config: Config, path: Path) -> "Encoder":
        return cls(config, map_arrays(path))

    def save(self, path: Path) -> None:
        save_arrays(path, self.fitted)

    @property
    def missing_words(self) -> dict[str, list[str]]:
        """By column, the words that training took for a missing value."""
        return json.loads(self.fitted["missing_words"].tobytes())

    @missing_words.setter
    def missing_words(self, words: dict[str, list[str]]) -> None:
        self.fitted["missing_words"] = np.frombuffer(json.dumps(words).encode(), np.uint8)

    def table_rows(self, name: str) -> int:
        name = self.config.table_of(name)
        return self.config.id_features[name].fixed_rows or max(
            1, len(self.fitted[f"vocabulary/{name}"])
        )

    def label_moments(self, task: str) -> tuple[float, float]:
        index = list(self.config.labelled_tasks).index(task)
        return float(self.fitted["mean/labels"][index]), float(self.fitted["std/labels"][index])

    def encode(self, raw: Rows) -> Rows:
        codes, sizes = raw.matrices["ids"], self._hash_sizes
        ids = _hashed(codes, np.maximum(sizes, 1)) if sizes.any() else np.empty_like(codes)
        for column in np.flatnonzero(sizes == 0):
            ids[:, column] = self.look_up(self._single_ids[column], codes[:, column])
        bags = {
            n: replace(bags, values=self.look_up(n, bags.values)) for n, bags in raw.bags.items()
        }
        numbers = self._transform(raw.matrices["numbers"])
        return Rows({**raw.matrices, "ids": ids, "numbers": numbers}, bags)

    def look_up(self, name: str, codes: np.ndarray) -> np.ndarray:
        name = self.config.table_of(name)
        feature = self.config.id_features[name]
        if feature.has_vocabulary:
            if not len(vocabulary := self.fitted[f"vocabulary/{name}"]):
                return np.full_like(codes, MISSING)
            rows = np.searchsorted(vocabulary, codes).clip(max=len(vocabulary) - 1)
            return np.where(vocabulary[rows] == codes, rows, MISSING)
        if feature.hash:
            return _hashed(codes, np.uint64(feature.hash))
        if not isinstance(feature, BucketFeature):
            return codes
        rows = np.searchsorted(self.fitted[f"buckets/{name}"], codes.view(np.float64), side="right")
        return np.where(codes == MISSING, MISSING, rows)

    def _transform(self, numbers: np.ndarray) -> np.ndarray:
        if (is_scaled := self._transforms == "standardize").any():
            scaled = (numbers - self.fitted["mean/numbers"]) / self.fitted["std/numbers"]
            numbers = np.where(is_scaled, scaled, numbers)
        if (is_log := self._transforms == "log1p").any():
            numbers = np.where(is_log, np.sign(numbers) * np.log1p(np.abs(numbers)), numbers)
        return np.nan_to_num(numbers.astype(np.float32), copy=False)


def _hashed(codes: np.ndarray, rows: np.ndarray | np.uint64) -> np.ndarray:
    found = np.empty_like(codes)
    for start in range(0, len(codes), _ROWS_IN_CACHE):
        part = codes[start : start + _ROWS_IN_CACHE]
        hashed = (splitmix64(part) % rows).view(np.int64)
        found[start : start + len(part)] = np.where(part == MISSING, MISSING, hashed)
    return found


def codes_by_feature(config: Config, rows: Rows) -> dict[str, np.ndarray]:
    single = dict(zip(config.single_id_features, rows.matrices["ids"].T, strict=True))
    return single | {name: bags.values for name, bags in rows.bags.items()}
