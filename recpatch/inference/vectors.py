"""`recpatch vectors`: a table's or a tower's vectors by raw id."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

from recpatch.bundle import manifest as files
from recpatch.bundle.scorer import Scorer
from recpatch.bundle.tables import ROWS_AT_A_TIME, StoredTable
from recpatch.config.schema.root import Config
from recpatch.data.columns.ids import is_hashed
from recpatch.data.features.vocabulary import raw_ids, spelled_ids
from recpatch.data.io.writers import table_writer
from recpatch.data.prepare.distinct_ids import distinct_ids, last_rows
from recpatch.errors import UserError, suggest
from recpatch.inference.bundle_writer import scratch_beside, write_bundle, write_tables
from recpatch.runs.trained_run import TrainedRun

# Raw ids, and their vectors.
Block = tuple[pa.Array, torch.Tensor]


@torch.no_grad()
def write_vectors(run: TrainedRun, name: str, output: Path, table_only: bool) -> list[str]:
    """Returns what to tell the user."""
    config = run.config
    notes: list[str] = []
    user = None if table_only else _user_of(config)
    if name not in (choices := [*config.id_features, *filter(None, [user])]):
        raise UserError(f"the run has no id feature {name!r}; {suggest(name, choices)}")
    if getattr(config.features.get(name), "cross", None):
        raise UserError(f"{name} is a cross, whose rows have no raw ids")
    run.check_output(output)
    is_item = config.retrieval and name == config.retrieval.item and not table_only
    with table_writer(output) as write, scratch_beside(output) as folder:
        if name == user:
            kind, blocks = "query", _queries(run, name, Scorer(folder, write_bundle(run, folder)))
        elif is_item and config.model.type == "two_tower":
            vectors = Scorer(folder, write_bundle(run, folder)).objective.tasks[0].item_vectors
            kind, blocks = "item tower's", iter([(raw_ids(run.encoder, name), vectors)])
        else:
            kind, blocks = "table's", _table_rows(run, name, folder, notes)
        count = 0
        for ids, vectors in blocks:
            ids = ids.cast(pa.string()) if pa.types.is_large_string(ids.type) else ids
            lists = pa.FixedSizeListArray.from_arrays(vectors.flatten().numpy(), vectors.shape[1])
            write(pa.table({"id" if name == "vector" else name: ids, "vector": lists}))
            count += len(ids)
        if not count:
            raise UserError(f"no id of {name} has a vector")
    return [*notes, f"Wrote the {kind} vectors of {count:,} ids to {output}"]


def _user_of(config: Config) -> str | None:
    """The feature or the column of `data.history.user`, or else the first id of the query."""
    if not config.retrieval:
        return None
    of_item = {config.retrieval.item, *getattr(config.model, "item_features", ())}
    features = {n: config.id_features[n] for n in config.single_id_features if n not in of_item}
    ids = [n for n, f in features.items() if f.type == "id" and not f.cross]
    if history := config.data.history:
        return next((name for name in ids if features[name].column == history.user), history.user)
    return next(iter(ids), None)


def _table_rows(run: TrainedRun, name: str, folder: Path, notes: list[str]) -> Iterator[Block]:
    config, owner = run.config, run.config.table_of(name)
    write_tables(run, folder, [owner])
    table, feature = (
        StoredTable(folder / files.table_file(config, owner)),
        config.id_features[owner],
    )
    if feature.hash or feature.zch:
        # Neither keeps the text of its ids, so that comes from the data.
        codes, texts = np.empty(0, np.int64), pa.array([], pa.large_string())
        resident = None if table.ids is None else table.ids.numpy()
        if resident is None or is_hashed(resident).any():
            with run.reading_data():
                codes, texts = distinct_ids(config, owner)
        if resident is not None:
            texts = texts.filter(np.isin(codes[is_hashed(codes)], resident))
            codes = resident[~is_hashed(resident) | np.isin(resident, codes)]
            if lost := len(resident) - len(codes):
                notes.append(f"Note: {lost:,} ids are left out, as their text is not in the data.")
        ids, rows = (
            spelled_ids(codes, texts),
            table.rows_of(torch.from_numpy(run.encoder.look_up(owner, codes))),
        )
    else:
        ids = raw_ids(run.encoder, owner)
        rows = torch.arange(len(ids))
    for first in range(0, len(ids), ROWS_AT_A_TIME):
        part = slice(first, first + ROWS_AT_A_TIME)
        yield ids[part], table(rows[part])[:, : config.dim_of(owner)]


def _queries(run: TrainedRun, name: str, scorer: Scorer) -> Iterator[Block]:
    """As of now: with each user's whole history, and the other features of their last row."""
    column = getattr(run.config.features.get(name), "column", name)
    with run.reading_data():
        ids, chunk = last_rows(run.config, column, scorer.new_rows.columns(lambda _: False)[1])
    task, first = scorer.objective.tasks[0], 0
    for batch in scorer.batches(scorer.new_rows.encode(chunk)):
        queries = task.queries(scorer.objective.model(scorer.inputs(batch)), batch)
        yield ids[first : first + len(queries)], queries
        first += len(queries)
