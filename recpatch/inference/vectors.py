"""`recpatch vectors`: write a table's or a tower's vectors by raw id."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from recpatch.bundle.manifest import table_file
from recpatch.bundle.scorer import BLOCK_ROWS, Scorer, StoredTable
from recpatch.config.layout import Layout
from recpatch.console import printable
from recpatch.data.distinct_ids import distinct_ids, last_rows
from recpatch.errors import UserError, suggest
from recpatch.features.statistics import is_among
from recpatch.features.vocabulary import answered_item_ids, codes_as_raw_ids, raw_ids
from recpatch.files.publish import scratch_beside, writing_to
from recpatch.inference.export import write_bundle, write_tables
from recpatch.read.ids import is_hashed
from recpatch.read.write import table_writer
from recpatch.runs.trained_run import TrainedRun

log = logging.getLogger(__name__)

# Raw ids, and their vectors.
_Block = tuple[pa.Array, torch.Tensor]


@torch.no_grad()
def write_vectors(
    run: TrainedRun, name: str, output: Path, table_only: bool, items_path: str | None = None
) -> None:
    """Write the vectors of a feature, or of a retrieval task's users."""
    layout = run.layout
    user = None if table_only else _user_feature(layout)
    choices = [*layout.sparse_features, user] if user else list(layout.sparse_features)
    if name not in choices:
        raise UserError(f"the run has no id feature {name!r}; {suggest(name, choices)}")
    if name in layout.features and layout.features[name].is_cross:
        raise UserError(f"{name} is a cross, whose rows have no raw ids")

    is_item = layout.retrieval is not None and name == layout.retrieval.item and not table_only
    if is_item or name == user:
        run.use_current_items(items_path)
        if layout.remembers:
            log.warning("the vectors lack the terms of repeat and trend, which only predict adds")
    elif items_path:
        raise UserError("--items goes with a retrieval task's item or user, and without --table")
    run.check_output(output)
    unavailable: Any = run.encoder.catalogue.unavailable if is_item else []
    count = 0
    first_position = 0
    with table_writer(output) as write, writing_to(output), scratch_beside(output) as scratch:
        if name == user:
            kind, blocks = "query", _query_vectors(run, name, scratch)
        elif is_item and layout.has_item_tower:
            kind, blocks = "item tower's", _item_tower_vectors(run, name, scratch)
        else:
            kind, blocks = "table's", _table_vectors(run, name, scratch)
        item_ids = answered_item_ids(run.encoder) if is_item else None
        for ids, vectors in blocks:
            if item_ids is not None:
                ids = item_ids[first_position : first_position + len(ids)]
            is_kept = ~np.isin(first_position + np.arange(len(ids)), unavailable)
            first_position += len(ids)
            ids, vectors = ids.filter(is_kept), vectors[torch.from_numpy(is_kept)]
            if pa.types.is_large_string(ids.type):
                ids = ids.cast(pa.string())
            lists = pa.FixedSizeListArray.from_arrays(vectors.flatten().numpy(), vectors.shape[1])
            write(pa.table({"id" if name == "vector" else name: ids, "vector": lists}))
            count += len(ids)
        if not count:
            raise UserError(f"no id of {name} has a vector")
    log.info(printable(f"Wrote the {kind} vectors of {count:,} ids to {output}"))


def _user_feature(layout: Layout) -> str | None:
    """Return the feature or the column of `data.history.user`, or else the query's first id."""
    if not layout.retrieval:
        return None
    of_queries = set(layout.of_rows) - layout.item_features
    candidates = {
        name: feature
        for name, feature in layout.sparse_features.items()
        if name in of_queries
        and not (feature.has_bags or feature.is_cross or feature.lookup == "computed")
    }
    if layout.data.history:
        column = layout.data.history.user
        return next((name for name, f in candidates.items() if f.column == column), column)
    return next(iter(candidates), None)


def _query_vectors(run: TrainedRun, name: str, scratch: Path) -> Iterator[_Block]:
    """Each user's query has their whole history, and the other features of their last row."""
    scorer = Scorer(scratch, write_bundle(run, scratch))
    feature = run.layout.sparse_features.get(name)
    column = feature.column if feature else name
    with run.reading_data():
        ids, chunk = last_rows(run.source, column, scorer.inference_encoder.required_columns)
    (head,) = scorer.dense_model.tasks
    start = 0
    for batch, outputs in scorer.score(scorer.inference_encoder.encode(chunk)):
        yield ids[start : start + batch.real_rows], head.queries(outputs, batch)
        start += batch.real_rows


def _item_tower_vectors(run: TrainedRun, name: str, scratch: Path) -> Iterator[_Block]:
    (head,) = Scorer(scratch, write_bundle(run, scratch)).dense_model.tasks
    yield answered_item_ids(run.encoder), head.item_vectors


def _table_vectors(run: TrainedRun, name: str, scratch: Path) -> Iterator[_Block]:
    layout = run.layout
    owner = layout.table_of(name)
    write_tables(run, scratch, [owner])
    table = StoredTable(scratch / table_file(layout, owner))
    if layout.table_owner(name).lookup in ("hash", "zch"):
        codes, texts = _ids_from_data(run, owner, table)
        ids = codes_as_raw_ids(codes, texts)
        rows = table.rows_of(torch.from_numpy(run.encoder.look_up(owner, codes)))
    else:
        ids = raw_ids(run.encoder, owner)
        rows = torch.arange(len(ids))
    for start in range(0, len(ids), BLOCK_ROWS):
        block = slice(start, start + BLOCK_ROWS)
        yield ids[block], table(rows[block])[:, : layout.dim_of(owner)]


def _ids_from_data(run: TrainedRun, owner: str, table: StoredTable) -> tuple[np.ndarray, pa.Array]:
    """Return the codes and the texts of a hashed or ZCH table's ids, which keeps no text itself."""
    resident = None if table.ids is None else table.ids.numpy()
    if resident is not None and not is_hashed(resident).any():  # All are integers.
        return resident, pa.array([], pa.large_string())
    with run.reading_data():
        codes, texts = distinct_ids(run.source, owner)
    if resident is None:
        return codes, texts
    texts = texts.filter(is_among(codes[is_hashed(codes)], resident))
    codes = resident[~is_hashed(resident) | is_among(resident, codes)]
    if left_out := len(resident) - len(codes):
        log.warning(f"{left_out:,} ids are left out, as their text is not in the data")
    return codes, texts
