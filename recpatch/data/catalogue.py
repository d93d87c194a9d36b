"""One row for each item of a retrieval task."""

from dataclasses import replace

import numpy as np

from recpatch.data.ids import MISSING
from recpatch.data.rows import Rows


def make_catalogue(training_rows: Rows, item_column: int, size: int) -> Rows:
    """An item has the features of its first training row, and the number of those in `counts`."""
    first, counts = np.full(size, len(training_rows)), np.zeros(size, np.int64)
    for start, rows in training_rows.slices():
        (known,) = np.nonzero(rows.matrices["ids"][:, item_column] != MISSING)
        items = rows.matrices["ids"][known, item_column]
        np.minimum.at(first, items, start + known)
        np.add.at(counts, items, 1)
    # An item that only occurs inside sequences has nothing but its id.
    rowless = counts == 0
    catalogue = training_rows.take(np.where(rowless, 0, first))
    catalogue.matrices["ids"][rowless] = MISSING
    catalogue.matrices["ids"][:, item_column] = np.arange(size)
    catalogue.matrices["numbers"][rowless] = 0
    for bags in catalogue.bags.values():
        bags.values[np.repeat(rowless, bags.lengths)] = MISSING
    return replace(catalogue, matrices={**catalogue.matrices, "counts": counts})
