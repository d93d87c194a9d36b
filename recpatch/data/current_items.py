"""Bring a trained run's catalogue up to date: new items, changed features, and those that are gone.

New items go after the others, and gone ones stay in their places, since histories name them.
"""

import logging
from dataclasses import replace

import numpy as np

from recpatch.data.item_features import blank_items, count_changed, join_features, joined_features
from recpatch.data.prepare.catalogue import (
    codes_of,
    item_table_keys,
    knowing_added_items,
    lacks_id_type,
    listed_items,
)
from recpatch.features.catalogue import Catalogue
from recpatch.features.encoder import Encoder
from recpatch.features.events import by_feature
from recpatch.features.rows import Rows
from recpatch.features.statistics import is_among
from recpatch.features.vocabulary import store_added_ids
from recpatch.read.ids import MISSING
from recpatch.read.join import SideTable
from recpatch.read.source import DataSource

log = logging.getLogger(__name__)


def current_items(
    encoder: Encoder, before: Catalogue, source: DataSource, items: SideTable | None
) -> tuple[Encoder, Catalogue]:
    """Follow the side tables as they are now. With `items`, the catalogue is that table's."""
    layout = encoder.layout
    columns = [items.keys] if items else item_table_keys(layout, source.side_tables)
    if not columns:
        return encoder, before
    listed, joined = codes_of(columns), joined_features(source, items)
    added = listed[~is_among(listed, np.append(before.trained, MISSING))]
    if not (items or listed_items(layout, source.side_tables)):
        added = added[:0]
    if len(added) and not joined:
        log.warning(f"{len(added):,} new items are left out, since the model has only their ids")
        added = added[:0]
    now = replace(before, added=added, text_ids=before.has_text_ids)
    is_available = _is_available(
        before, now, listed, is_whole=bool(items), has_features=bool(joined)
    )
    is_available &= ~lacks_id_type(layout, now, ~is_available)
    now = replace(now, unavailable=np.flatnonzero(~is_available))
    encoder = encoder.with_catalogue(now)
    if len(added):
        store_added_ids(encoder, columns)

    old_positions = before.positions(now.codes)
    was_available = (old_positions != MISSING) & before.is_available[old_positions.clip(min=0)]
    kept = np.flatnonzero(is_available & was_available)
    changed = 0
    if before.features and layout.has_item_tower:
        now = now.with_features(_with_added_items(encoder, before.rows, old_positions))
        side_tables = [items, *source.side_tables] if items else source.side_tables
        join_features(
            encoder, now, np.flatnonzero(is_among(now.codes, listed)), side_tables, joined
        )
    if joined:
        changed = count_changed(
            by_feature(layout, before.rows, joined).take(old_positions[kept]),
            by_feature(layout, now.rows, joined).take(kept),
        )
    counts = now.available - len(kept), changed, before.available - len(kept)
    if any(counts):
        log.warning("since training, {:,} items are new, {:,} changed, {:,} gone".format(*counts))
    return encoder, now


def _is_available(
    before: Catalogue, now: Catalogue, listed: np.ndarray, is_whole: bool, has_features: bool
) -> np.ndarray:
    """Unless the list `is_whole`, an item that was never on it stays as it was."""
    codes, trained = now.codes, len(now.trained)
    is_listed = is_among(codes, listed)
    was_available = np.append(before.is_available[:trained], np.zeros(len(now.added), bool))
    if is_whole:
        was_available &= is_listed
    was_available &= is_listed | ~is_among(codes, before.listed)
    # With `size`, a row that no item had may have one now.
    return was_available | (is_listed & (has_features | (now.total_counts > 0)))


def _with_added_items(encoder: Encoder, features: Rows, old_positions: np.ndarray) -> Rows:
    """Return a copy that may be written to, with a blank row for each item that had none."""
    catalogue, is_new = encoder.catalogue, old_positions == MISSING
    rows = features.take(old_positions.clip(min=0))
    blank_items(rows, is_new)
    column = encoder.layout.single_id_features.index(catalogue.item)
    rows.matrices["ids"][is_new, column] = encoder.table_ids(
        catalogue.item, catalogue.codes[is_new]
    )
    if events := features.events:
        columns = knowing_added_items(encoder, events.columns)
        events = events if columns is events.columns else events.with_columns(columns)
    return replace(rows, events=events)
