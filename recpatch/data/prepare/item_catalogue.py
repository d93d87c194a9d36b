"""The catalogue: one encoded row for each item, for retrieval and for sampled negatives."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from recpatch.data.columns.ids import MISSING
from recpatch.data.features.encoder import Encoder
from recpatch.data.features.inference_encoder import InferenceEncoder
from recpatch.data.features.vocabulary import raw_ids
from recpatch.data.io.chunk import Chunk
from recpatch.data.io.side_table import SideTable
from recpatch.data.rows import Rows


def make_catalogue(training_rows: Rows, item_column: int, size: int) -> Rows:
    """Give each item the features of its first training row, and its number of rows as `counts`."""
    first_rows = np.full(size, len(training_rows))
    counts = np.zeros(size, np.int64)
    for start, rows in training_rows.slices():
        with_item = np.flatnonzero(rows.matrices["ids"][:, item_column] != MISSING)
        items = rows.matrices["ids"][with_item, item_column]
        np.minimum.at(first_rows, items, start + with_item)
        np.add.at(counts, items, 1)
    # An item that only occurs inside sequences, or in an older run, has nothing but its id so far.
    has_no_row = counts == 0
    catalogue = training_rows.take(np.where(has_no_row, 0, first_rows))
    catalogue.matrices["ids"][has_no_row] = MISSING
    catalogue.matrices["ids"][:, item_column] = np.arange(size)
    catalogue.matrices["numbers"][has_no_row] = 0
    for bags in catalogue.bags.values():
        bags.values[np.repeat(has_no_row, bags.lengths)] = MISSING
    return replace(catalogue, matrices={**catalogue.matrices, "counts": counts})


def join_items_without_rows(
    catalogue: Rows, encoder: Encoder, side_tables: Sequence[SideTable]
) -> list[str]:
    """Give items without a training row their joined features. Returns notes for the user."""
    config = encoder.config
    assert config.retrieval is not None
    items = np.flatnonzero(catalogue.matrices["counts"] == 0)
    if not len(items):
        return []
    item_feature = config.sparse_features[config.retrieval.item]
    if not item_feature.is_cross:
        ids = raw_ids(encoder, config.retrieval.item).take(items)
        chunk = Chunk.in_memory("the items", pa.table({item_feature.column: ids}))
        # Training never read these rows of the side tables, so bad ones are no reason to stop.
        encode = InferenceEncoder(encoder, side_tables, None, labelled=False).encode
        good, rows = chunk.convert_good_rows(encode)
        if rows is not None:
            _overwrite(catalogue, items[good], rows)

    available = {item_feature.column, *(name for side in side_tables for name in side.columns)}
    lacking = [
        name
        for name in config.model.item_tower_features
        if not available.issuperset(config.features[name].value_columns)
    ]
    if not lacking:
        return []
    return [f"{len(items):,} items have no training row, and so lack {', '.join(lacking)}"]


def _overwrite(catalogue: Rows, items: np.ndarray, rows: Rows) -> None:
    for name in ("ids", "numbers"):
        catalogue.matrices[name][items] = rows.matrices[name]
    is_replaced = np.isin(np.arange(len(catalogue)), items)
    source_rows = (np.cumsum(is_replaced) - 1).clip(min=0)
    for name, bags in rows.bags.items():
        catalogue.bags[name] = catalogue.bags[name].replace_rows(
            is_replaced, bags.take(source_rows)
        )
