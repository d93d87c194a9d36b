"""Sampled negatives, for a log that holds nothing but clicks."""

import numpy as np

from recpatch.config.schema.root import Config
from recpatch.data.columns.ids import splitmix64
from recpatch.data.rows import Rows


def with_negatives(
    config: Config, clicks: Rows, catalogue: Rows, salt: int, first_row: int
) -> Rows:
    """Each row, and then its copies with other items, drawn evenly from those seen in training."""
    negatives = config.data.negatives
    assert negatives is not None
    each, item_column = negatives.count + 1, config.single_id_features.index(negatives.item)
    of_item = {
        "ids": np.isin(config.single_id_features, negatives.features),
        "numbers": np.isin(config.number_columns, negatives.features),
    }
    # Any other lacks its features, which would give its label away.
    candidates = np.flatnonzero(catalogue.matrices["counts"])
    rows = clicks.take(np.arange(len(clicks)).repeat(each))
    numbers = first_row * each + np.arange(len(rows))
    is_negative, own = numbers % each > 0, rows.matrices["ids"][:, item_column]
    # Drawn from all items but the row's own.
    place = np.searchsorted(candidates, own).clip(max=len(candidates) - 1)
    is_candidate = candidates[place] == own
    choices = (len(candidates) - is_candidate).astype(np.uint64)
    drawn = (splitmix64(numbers + (salt << 48)) % choices).astype(np.int64)
    items = catalogue.take(candidates[drawn + (is_candidate & (drawn >= place))])
    for name, columns in of_item.items():
        np.copyto(rows.matrices[name], items.matrices[name], where=is_negative[:, None] & columns)
    for name in set(rows.bags) & set(negatives.features):
        rows.bags[name] = rows.bags[name].or_else(items.bags[name], is_negative)
    rows.matrices["labels"][is_negative] = 0
    return rows
