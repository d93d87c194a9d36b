"""Sampled negatives, for a log that holds nothing but clicks."""

from collections.abc import Iterator

import numpy as np

from recpatch.config.schema import Config
from recpatch.data.ids import scramble
from recpatch.data.rows import Bags, Rows


def with_negatives(config: Config, clicks: Rows, catalogue: Rows, salt: int) -> Iterator[Rows]:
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
    for start, rows in clicks.slices(each):
        rows = rows.take(np.arange(len(rows)).repeat(each))
        numbers = start * each + np.arange(len(rows))
        is_negative, own = numbers % each > 0, rows.matrices["ids"][:, item_column]
        # Drawn from all items but the row's own.
        place = np.searchsorted(candidates, own).clip(max=len(candidates) - 1)
        is_candidate = candidates[place] == own
        choices = (len(candidates) - is_candidate).astype(np.uint64)
        drawn = (scramble(numbers + (salt << 48)) % choices).astype(np.int64)
        items = catalogue.take(candidates[drawn + (is_candidate & (drawn >= place))])
        for name, columns in of_item.items():
            np.copyto(
                rows.matrices[name], items.matrices[name], where=is_negative[:, None] & columns
            )
        for name in set(rows.bags) & set(negatives.features):
            rows.bags[name] = _either(rows.bags[name], items.bags[name], is_negative)
        rows.matrices["labels"][is_negative] = 0
        yield rows


def _either(first: Bags, second: Bags, takes_second: np.ndarray) -> Bags:
    weights = (
        None
        if first.weights is None or second.weights is None
        else np.append(first.weights, second.weights)
    )
    both = Bags.from_lengths(
        np.append(first.lengths, second.lengths), np.append(first.values, second.values), weights
    )
    return both.take(np.arange(len(takes_second)) + len(takes_second) * takes_second)
