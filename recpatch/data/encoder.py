"""What is fitted on the training rows, and how it turns raw rows into a model's input."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from recpatch.config.schema import Config
from recpatch.data.ids import MISSING, scramble
from recpatch.data.rows import Bags, Rows
from recpatch.data.statistics import IdCounts, Moments


class Encoder:
    """An id that is missing, or not in its vocabulary, comes out as MISSING and reads zeros."""

    def __init__(self, config: Config, fitted: dict[str, np.ndarray]) -> None:
        self.config, self.fitted = config, fitted

    @classmethod
    def fit(cls, config: Config, training_rows: Iterable[Rows]) -> "Encoder":
        counts = {n: IdCounts() for n, f in config.id_features.items() if f.has_vocabulary}
        moments = {
            "numbers": Moments(len(config.number_features)),
            "labels": Moments(len(config.labelled_tasks)),
        }
        for rows in training_rows:
            for name, codes in _codes_by_feature(config, rows).items():
                if (table := _table_of(config, name)) in counts:
                    counts[table].add(codes[codes != MISSING])
            for name, summary in moments.items():
                summary.add(rows.matrices[name])
        fitted = {f"vocabulary/{name}": seen.result()[0] for name, seen in counts.items()}
        for name, summary in moments.items():
            fitted |= {f"mean/{name}": summary.mean, f"std/{name}": summary.std}
        return cls(config, fitted)

    @classmethod
    def load(cls, config: Config, path: Path) -> "Encoder":
        return cls(config, load_file(path))

    def save(self, path: Path) -> None:
        save_file(self.fitted, path)

    def table_rows(self, name: str) -> int:
        feature = self.config.id_features[name]
        return feature.hash or feature.zch or max(1, len(self.fitted[f"vocabulary/{name}"]))

    def label_moments(self, task: str) -> tuple[float, float]:
        index = list(self.config.labelled_tasks).index(task)
        return float(self.fitted["mean/labels"][index]), float(self.fitted["std/labels"][index])

    def encode(self, raw: Rows) -> Rows:
        ids = np.empty_like(raw.matrices["ids"])
        for column, name in enumerate(self.config.single_id_features):
            ids[:, column] = self.look_up(name, raw.matrices["ids"][:, column])
        bags = {n: Bags(b.offsets, self.look_up(n, b.values)) for n, b in raw.bags.items()}
        numbers = self._transform(raw.matrices["numbers"])
        return Rows({**raw.matrices, "ids": ids, "numbers": numbers}, bags)

    def look_up(self, name: str, codes: np.ndarray) -> np.ndarray:
        name = _table_of(self.config, name)
        feature = self.config.id_features[name]
        if feature.zch:
            return codes
        if feature.hash:
            rows = (scramble(codes) % np.uint64(feature.hash)).astype(np.int64)
            return np.where(codes == MISSING, MISSING, rows)
        vocabulary = self.fitted[f"vocabulary/{name}"]
        if not len(vocabulary):
            return np.full_like(codes, MISSING)
        rows = np.searchsorted(vocabulary, codes).clip(max=len(vocabulary) - 1)
        return np.where(vocabulary[rows] == codes, rows, MISSING)

    def _transform(self, raw: np.ndarray) -> np.ndarray:
        kinds = np.array([f.transform for f in self.config.number_features.values()], dtype=str)
        standardized = (raw - self.fitted["mean/numbers"]) / self.fitted["std/numbers"]
        numbers = np.where(kinds == "standardize", standardized, raw)
        numbers = np.where(kinds == "log1p", np.sign(raw) * np.log1p(np.abs(raw)), numbers)
        return np.nan_to_num(numbers).astype(np.float32)


def _codes_by_feature(config: Config, rows: Rows) -> dict[str, np.ndarray]:
    single = dict(zip(config.single_id_features, rows.matrices["ids"].T, strict=True))
    return single | {name: bags.values for name, bags in rows.bags.items()}


def _table_of(config: Config, feature: str) -> str:
    return config.sequence_features[feature].of if feature in config.sequence_features else feature
