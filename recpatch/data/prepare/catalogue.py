"""Find a run's items, count them, and give each its features."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa

from recpatch.config.layout import Layout
from recpatch.config.schema.tasks import RetrievalTask
from recpatch.data.item_features import blank_items, carry_features, join_features, joined_features
from recpatch.features.catalogue import Catalogue
from recpatch.features.encoder import Encoder, EncoderWarmStart
from recpatch.features.events import CODES, POSITIONS
from recpatch.features.pretrained import read_pretrained
from recpatch.features.rows import Rows, codes_by_feature
from recpatch.features.statistics import IdCounts, is_among, sorted_distinct
from recpatch.read.ids import MISSING, id_codes, is_hashed
from recpatch.read.join import SideTable
from recpatch.read.source import DataSource

log = logging.getLogger(__name__)

# The largest share of the training rows whose items may be left out for the type of their ids.
_MAX_UNNAMED_SHARE = 0.1


def item_table_keys(layout: Layout, side_tables: Sequence[SideTable]) -> list[pa.Array]:
    """Return the keys of each side table that is joined on a retrieval task's item."""
    return [side.keys for side in _item_tables(layout, side_tables)]


def listed_items(layout: Layout, side_tables: Sequence[SideTable]) -> list[pa.Array]:
    """The same, for those that give the items their features."""
    columns = {c for name in layout.item_features for c in layout.features[name].value_columns}
    columns.update(key for side in side_tables for key in side.key_columns)
    return [s.keys for s in _item_tables(layout, side_tables) if columns.intersection(s.columns)]


def _item_tables(layout: Layout, side_tables: Sequence[SideTable]) -> list[SideTable]:
    if not layout.retrieval or layout.features[layout.retrieval.item].is_cross:
        return []
    column = layout.sparse_features[layout.retrieval.item].column
    return [side for side in side_tables if side.key_columns == [column]]


def codes_of(columns: Iterable[pa.Array], *more: np.ndarray) -> np.ndarray:
    """Return the distinct codes of some columns of raw ids, and of `more`, sorted."""
    return sorted_distinct(np.empty(0, np.int64), *map(id_codes, columns), *more)


def with_items(
    encoder: Encoder,
    training_rows: Iterable[Rows],
    source: DataSource,
    older: Encoder | None,
    repeated: Mapping[str, IdCounts],
) -> tuple[Encoder, list[pa.Array]]:
    """List the items: those that the table has learned, and those that have listed features.

    Also return the raw ids of the listed ones, which may be in no row. `repeated` counts each
    feature's ids in the training rows that `older` has counted already.
    """
    layout, catalogue = encoder.layout, encoder.catalogue
    item, task, old = catalogue.item, layout.retrieval, _inherited(encoder, older)
    listed = listed_items(layout, source.side_tables) if layout.has_item_tower else []
    if layout.samples_negatives:
        lookup = layout.sparse_features[item].lookup
        found = IdCounts()
        if lookup != "size":
            found.add(codes_of(listed))
        if lookup in ("size", "vocabulary"):
            found.add(catalogue.codes)
        else:
            for codes in _ids_of_table(layout, item, training_rows):
                found.add(codes)
            if not old.is_table:
                found.add(np.asarray(old.trained))
        codes, _ = found.result()
        catalogue = replace(catalogue, trained=codes[codes != MISSING], is_table=False)
    if item and not catalogue:
        raise layout.error(("features", item), "no training row has an item")
    if not task:
        return encoder, []

    if old:
        codes = catalogue.codes
        earlier = _values_at(old.total_counts, old.positions(codes)) - repeated[item].of(codes)
        catalogue = replace(catalogue, earlier_counts=earlier.clip(min=0))
    if listed and joined_features(source):
        codes = codes_of(listed)
        is_added = (catalogue.positions(codes) == MISSING) & (codes != MISSING)
        catalogue = replace(catalogue, added=codes[is_added])
    if task.id_type or old:
        text_ids = task.id_type == "text" if task.id_type else old.has_text_ids
        catalogue = replace(catalogue, text_ids=text_ids)
    return encoder.with_catalogue(catalogue), listed


def knowing_added_items(encoder: Encoder, columns: Rows) -> Rows:
    """Give events the positions of added items, which the item's table does not know."""
    stored, item = columns.matrices, str(encoder.layout.event_item)
    if not (len(encoder.catalogue.added) or POSITIONS in stored):
        return columns
    codes = stored[CODES]
    known = {item: encoder.encode_ids(item, codes), POSITIONS: encoder.catalogue.positions(codes)}
    known = {name: np.where(codes == MISSING, stored[item], ids) for name, ids in known.items()}
    return replace(columns, matrices=stored | known)


def _inherited(encoder: Encoder, older: Encoder | None) -> Catalogue:
    """Return the catalogue of a warm start's run, or an empty one unless it is of these items."""
    item = encoder.catalogue.item
    if older and older.layout.retrieval and older.catalogue.item == item:
        return older.catalogue
    return Catalogue(item, range(0))


def _values_at(values: np.ndarray, positions: np.ndarray) -> np.ndarray:
    return np.where(positions == MISSING, 0, values[positions.clip(min=0)])


def _ids_of_table(layout: Layout, item: str, slices: Iterable[Rows]) -> Iterator[np.ndarray]:
    """Yield the ids of all features that read the item's table."""
    for rows in slices:
        for name, ids in codes_by_feature(layout, rows).items():
            if layout.table_of(name) == layout.table_of(item):
                yield ids


def counted_items(
    encoder: Encoder, training_rows: Rows, on_progress: Callable[[], None]
) -> Catalogue:
    """Give the encoder's items their counts, and the features of their first encoded row."""
    catalogue = encoder.catalogue
    column = encoder.layout.single_id_features.index(catalogue.item)
    features, counts = _first_rows(training_rows, column, len(catalogue), on_progress)
    features.matrices["ids"][:, column] = encoder.table_ids(catalogue.item, catalogue.codes)
    return replace(catalogue, features=features, trained_counts=counts[: len(catalogue.trained)])


def build_catalogue(
    encoder: Encoder,
    training_rows: Rows,
    source: DataSource,
    start: EncoderWarmStart | None,
    on_progress: Callable[[], None],
) -> Catalogue:
    """Give the encoder's items their counts, features and availability, from the encoded rows."""
    layout = encoder.layout
    if not encoder.catalogue:
        return encoder.catalogue
    catalogue = counted_items(encoder, training_rows, on_progress)
    if not layout.retrieval:
        return catalogue
    if layout.has_item_tower:
        _describe_items_without_rows(encoder, catalogue, source, start)

    old = _inherited(encoder, start.encoder if start else None)
    tables = _item_tables(layout, source.side_tables)
    catalogue = replace(catalogue, listed=codes_of((side.keys for side in tables), old.listed))
    is_out = _is_unused_row(encoder, training_rows, source.side_tables, old)
    if tables:
        is_out |= _is_delisted(layout, catalogue, tables)
    is_out |= lacks_id_type(layout, catalogue, is_out)
    return replace(catalogue, unavailable=np.flatnonzero(is_out))


def _first_rows(
    training_rows: Rows, item_column: int, size: int, on_progress: Callable[[], None]
) -> tuple[Rows, np.ndarray]:
    """Return each item's first training row, and its number of them."""
    first_rows = np.full(size, len(training_rows))
    counts = np.zeros(size, np.int64)
    for start, rows in training_rows.slices():
        on_progress()
        with_item = np.flatnonzero(rows.matrices["ids"][:, item_column] != MISSING)
        items = rows.matrices["ids"][with_item, item_column]
        np.minimum.at(first_rows, items, start + with_item)
        np.add.at(counts, items, 1)
    # An item that only occurs inside sequences, or in an older run, has nothing but its id so far.
    has_no_row = counts == 0
    features = training_rows.take(np.where(has_no_row, 0, first_rows))
    blank_items(features, has_no_row)
    return features, counts


def _describe_items_without_rows(
    encoder: Encoder, catalogue: Catalogue, source: DataSource, start: EncoderWarmStart | None
) -> None:
    """Give them their joined features, and the others that a warm start's run had, in place."""
    items, joined = np.flatnonzero(catalogue.counts == 0), joined_features(source)
    join_features(encoder, catalogue, items, source.side_tables, joined)
    others = sorted(encoder.layout.item_features - {catalogue.item, *joined})
    if start and len(catalogue.absent):
        old = start.encoder.catalogue.with_stored_features(start.context, None)
        if old.features and carry_features(encoder, catalogue, start.encoder, old, others):
            items = items[~is_among(items, catalogue.absent)]
    if others and len(items):
        log.warning(f"{len(items):,} items have no training row, and so lack {', '.join(others)}")


def _is_unused_row(
    encoder: Encoder, training_rows: Rows, side_tables: Sequence[SideTable], old: Catalogue
) -> np.ndarray:
    """Flag the rows of an item table with `size` that belong to no item."""
    layout, catalogue = encoder.layout, encoder.catalogue
    table = layout.table_of(catalogue.item)
    is_unused = np.zeros(len(catalogue), bool)
    if layout.table_owner(table).lookup != "size":
        return is_unused
    others = [codes_of(listed_items(layout, side_tables))]
    others.append(old.codes[old.is_available | (old.total_counts > 0)])
    if table in layout.pretrained_files:
        others.append(read_pretrained(encoder, table).matrices["rows"])
    is_unused[: len(catalogue.trained)] = True
    in_rows = _ids_of_table(layout, catalogue.item, (rows for _, rows in training_rows.slices()))
    for ids in chain(others, in_rows):
        is_unused[ids[(ids >= 0) & (ids < len(is_unused))]] = False
    return is_unused


def _is_delisted(layout: Layout, catalogue: Catalogue, tables: list[SideTable]) -> np.ndarray:
    """Flag the items that the side tables no longer list, or leave out of a list of all items.

    A table that has ever had at most half of the log's items only describes some of them.
    """
    ((name, task),) = layout.tasks.items()
    assert isinstance(task, RetrievalTask)
    codes, has_rows = catalogue.codes, catalogue.total_counts > 0
    was_listed = is_among(codes, catalogue.listed)
    lists_most = 2 * np.count_nonzero(was_listed & has_rows) > np.count_nonzero(has_rows)
    drops = task.unlisted == "drop" if task.unlisted else lists_most
    is_unlisted = ~is_among(codes, codes_of(side.keys for side in tables))
    is_out = is_unlisted & (was_listed | drops)

    files = " or ".join(Path(side.name).name for side in tables)
    if count := np.count_nonzero(is_out & (catalogue.counts > 0)):
        note = f"{count:,} items of the training rows are not in {files}, and are not recommended"
        has_choice = not task.unlisted and (is_out & has_rows & ~was_listed).any()
        log.warning(f"{note}; tasks.{name}.unlisted: keep changes that" if has_choice else note)
    elif not task.unlisted and not drops:
        log.warning(
            f"most items are not in {files}, so they are recommended all the same; "
            f"tasks.{name}.unlisted: drop changes that"
        )
    return is_out


def lacks_id_type(layout: Layout, catalogue: Catalogue, is_out: np.ndarray) -> np.ndarray:
    """Flag the items that answers cannot name, since their callers expect integers."""
    is_text = is_hashed(catalogue.codes) & ~is_out & (not catalogue.has_text_ids)
    if is_text.any():
        key = "tasks", *layout.tasks, "id_type"
        problem = f"{is_text.sum():,} items have ids that are no integers, as the answers' ids are"
        remedy = f"once your callers take text, train with {'.'.join(key)}: text"
        if catalogue.counts[is_text].sum() > _MAX_UNNAMED_SHARE * catalogue.counts.sum():
            raise layout.error(key, f"{problem}; {remedy}")
        log.warning(f"{problem}, and are not recommended; {remedy}")
    return is_text
