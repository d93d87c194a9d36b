"""One row for each item of a retrieval task."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from recpatch.data.columns.ids import MISSING
from recpatch.data.features.encoder import Encoder
from recpatch.data.features.inference_encoder import InferenceEncoder
from recpatch.data.features.vocabulary import raw_ids
from recpatch.data.io.chunk import BadRows, Chunk
from recpatch.data.io.source import open_side_tables
from recpatch.data.rows import Rows


def make_catalogue(training_rows: Rows, item_column: int, size: int) -> Rows:
    """An item has the features of its first training row, and the number of those in `counts`."""
    first, counts = np.full(size, len(training_rows)), np.zeros(size, np.int64)
    for start, rows in training_rows.slices():
        (known,) = np.nonzero(rows.matrices["ids"][:, item_column] != MISSING)
        items = rows.matrices["ids"][known, item_column]
        np.minimum.at(first, items, start + known)
        np.add.at(counts, items, 1)
    # An item that only occurs inside sequences, or in an older run, has nothing but its id so far.
    rowless = counts == 0
    catalogue = training_rows.take(np.where(rowless, 0, first))
    catalogue.matrices["ids"][rowless] = MISSING
    catalogue.matrices["ids"][:, item_column] = np.arange(size)
    catalogue.matrices["numbers"][rowless] = 0
    for bags in catalogue.bags.values():
        bags.values[np.repeat(rowless, bags.lengths)] = MISSING
    return replace(catalogue, matrices={**catalogue.matrices, "counts": counts})


def join_rowless_items(catalogue: Rows, encoder: Encoder) -> list[str]:
    """Give items without a training row what the side tables say of them. Returns notes."""
    config, (rowless,) = encoder.config, np.nonzero(catalogue.matrices["counts"] == 0)
    assert config.retrieval is not None
    if not len(rowless):
        return []
    item, sides = config.id_features[config.retrieval.item], open_side_tables(config)
    known = {item.column, *(column for side in sides for column in side.columns)}
    of_item = getattr(config.model, "item_features", ())
    lacking = [n for n in of_item if getattr(config.features[n], "column", None) not in known]
    note = f"{len(rowless):,} items have no training row, and so lack {', '.join(lacking)}"
    if not getattr(item, "cross", None):
        ids, new_rows = (
            raw_ids(encoder, config.retrieval.item),
            InferenceEncoder(encoder, list(sides), None, False),
        )
        while len(rowless):
            try:
                chunk = Chunk.in_memory("the items", pa.table({item.column: ids.take(rowless)}))
                _overwrite(catalogue, rowless, new_rows.encode(chunk))
                break
            except BadRows as bad:  # Training never read these, so they are no reason to stop it.
                rowless = np.delete(rowless, bad.rows)
    return [note] if lacking else []


def _overwrite(catalogue: Rows, rows: np.ndarray, new: Rows) -> None:
    for name in ("ids", "numbers"):
        catalogue.matrices[name][rows] = new.matrices[name]
    is_new = np.isin(np.arange(len(catalogue)), rows)
    for name, bags in new.bags.items():
        spread = bags.take((np.cumsum(is_new) - 1).clip(min=0))
        catalogue.bags[name] = catalogue.bags[name].or_else(spread, is_new)
