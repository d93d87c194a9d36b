"""Weigh each lookup's L2 penalty, so that a batch's rows stand in for the whole table.

An id that is looked up n times in N training rows gets the weight N / n (Zhou et al., 2018). Over
an epoch every row that is used then has the same penalty, however frequent it is.
"""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import torch

from recpatch.config.root import Config
from recpatch.data.batch import Batch, collate
from recpatch.data.features.statistics import IdCounts
from recpatch.data.rows import Rows


class PenaltyWeights:
    """Counts the ids of the training rows once. Its memory follows the distinct ids."""

    def __init__(self, config: Config, rows: Rows) -> None:
        self._tables = {name: config.table_of(name) for name in penalized_features(config)}
        counts: dict[str, IdCounts] = defaultdict(IdCounts)
        slices = rows.slices() if self._tables else ()
        for _, part in slices:
            # `take` copies the rows, since torch warns of arrays that are read-only.
            batch = collate(config, part.take(np.arange(len(part))), len(part), len(part), True)
            for name, table in self._tables.items():
                counts[table].add(batch.feature(name)[0].numpy())
        self._by_table = {}
        for table, of_table in counts.items():
            ids, lookups = of_table.result()
            weights = config.embedding_l2_of(table) * len(rows) / lookups
            self._by_table[table] = ids, weights.astype(np.float32)

    def add_to(self, batch: Batch) -> Batch:
        if not self._tables:
            return batch
        ids = batch.ids.numpy()
        weights, stop = np.zeros(len(ids), np.float32), 0
        for name, count in zip(batch.keys, batch.ids_per_key, strict=True):
            start, stop = stop, stop + count
            if name in self._tables:
                known_ids, of_id = self._by_table[self._tables[name]]
                weights[start:stop] = of_id[np.searchsorted(known_ids, ids[start:stop])]
        return replace(batch, penalty_weights=torch.from_numpy(weights))


def penalized_features(config: Config) -> list[str]:
    names = [*config.sparse_features, *config.sequence_features]
    return [name for name in names if config.embedding_l2_of(name)]
