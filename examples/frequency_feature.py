"""A feature type: an embedding for how often a value occurs in the training rows."""

from collections import Counter

import numpy as np

import recpatch


class Frequency(recpatch.SparseFeature):
    """Values that are about equally frequent share a row of the table."""

    levels: int = 12

    def column_keys(self):
        return {"column": "id"}

    def parse(self, columns):
        return columns.ids(self.column)

    def observe(self, summary, values):
        counts = summary or Counter()
        counts.update(values.tolist())
        return counts

    def fit(self, summary):
        ids = sorted(summary)
        return {
            "ids": np.array(ids, np.int64),
            "counts": np.array([summary[id_] for id_ in ids], np.int64),
        }

    def table_rows(self, fitted):
        return self.levels

    def encode(self, values, fitted):
        is_known = np.isin(values, fitted["ids"])
        counts = np.zeros(len(values))
        counts[is_known] = fitted["counts"][np.searchsorted(fitted["ids"], values[is_known])]
        rows = np.log2(1 + counts).astype(np.int64).clip(max=self.levels - 1)
        return np.where(values == self.MISSING, self.MISSING, rows)
