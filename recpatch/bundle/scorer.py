"""A bundle's model in plain PyTorch: the trainer's own classes, over tables in files."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from safetensors.torch import load_file

from recpatch.bundle import manifest as files
from recpatch.bundle.tables import StoredTable
from recpatch.data.arrays import map_arrays
from recpatch.data.batch import Batch, batch_of
from recpatch.data.context import Context
from recpatch.data.encoder import Encoder
from recpatch.data.new_rows import NewRows
from recpatch.data.reading.side_table import SideTable
from recpatch.data.rows import Rows
from recpatch.distributed.team import Team
from recpatch.models.axes import own_tables
from recpatch.models.contract import ModelInputs
from recpatch.models.inputs import make_inputs
from recpatch.models.tables import describe_tables
from recpatch.tasks.objective import Objective
from recpatch.tasks.retrieval import InBatchTask

BATCH_ROWS = 2048
ITEM_VECTORS = "item_vectors"


class Scorer:
    def __init__(self, folder: Path, manifest: files.Manifest) -> None:
        self.config = config = manifest.config
        self.encoder = Encoder.load(config, folder / files.FITTED)
        arrays = map_arrays(folder / files.CONTEXT)
        self.context = Context.from_arrays(arrays)
        sides = [
            SideTable.of(name, key, _read_table(arrays[f"side/{index}"]))
            for index, (name, key) in enumerate(manifest.side_tables)
        ]
        self.new_rows = NewRows(self.encoder, sides, self.context.histories, labelled=False)
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            # As in training, for whatever a model draws and does not save.
            torch.default_generator.manual_seed(config.seed)
            self.objective = Objective(config, self.encoder, Team(alone=True)).eval()
        self.tables = {
            table.feature: StoredTable(folder / files.table_file(config, table.feature))
            for table in describe_tables(config, self.encoder, self.objective.spec)
        }
        state = load_file(folder / files.DENSE)
        item_vectors = state.pop(ITEM_VECTORS, None)
        for key, feature in own_tables(self.objective.model).items():
            own = StoredTable(folder / files.table_file(config, feature))
            state[key] = own.weight if own.scale is None else own.weight * own.scale
        self.objective.model.load_state_dict(state, assign=True)
        for task in self.objective.tasks:
            if isinstance(task, InBatchTask):
                task.item_vectors = item_vectors

    def batches(self, rows: Rows) -> Iterator[Batch]:
        for start in range(0, len(rows), BATCH_ROWS):
            is_all = len(rows) <= BATCH_ROWS and rows.matrices["numbers"].flags.writeable
            part = (
                rows if is_all else rows.take(np.arange(start, min(start + BATCH_ROWS, len(rows))))
            )
            yield batch_of(self.config, part, len(part), len(part), training=False)

    def inputs(self, batch: Batch) -> ModelInputs:
        spec, config = self.objective.spec, self.config
        all_ids, all_lengths = (
            batch.ids.split(batch.ids_per_key),
            batch.lengths.view(len(batch.keys), -1),
        )
        weights = batch.id_weights
        all_weights = [None] * len(all_ids) if weights is None else weights.split(batch.ids_per_key)
        looked_up = {}
        for name, ids, lengths, weights in zip(
            batch.keys, all_ids, all_lengths, all_weights, strict=True
        ):
            if (table := self.tables.get(config.table_of(name))) is None:
                continue
            looked_up[name] = table(table.rows_of(ids))
            if name not in spec.sequences and name not in spec.unpooled:
                is_mean = config.id_features[config.table_of(name)].pooling == "mean"
                looked_up[name] = _pooled(looked_up[name], lengths, weights, is_mean)
        return make_inputs(spec, batch, looked_up)

    def compute_item_vectors(self) -> torch.Tensor:
        """Of the item tower."""
        assert self.context.catalogue is not None
        batches = self.batches(self.context.catalogue)
        return torch.cat([self.objective.model(self.inputs(batch))["items"] for batch in batches])


def _pooled(
    vectors: torch.Tensor, lengths: torch.Tensor, weights: torch.Tensor | None, is_mean: bool
) -> torch.Tensor:
    rows = torch.repeat_interleave(lengths)
    weights = torch.ones(len(rows)) if weights is None else weights
    sums = vectors.new_zeros(len(lengths), vectors.shape[1])
    sums.index_add_(0, rows, vectors * weights[:, None])
    if not is_mean:
        return sums
    totals = weights.new_zeros(len(lengths)).index_add_(0, rows, weights)[:, None]
    return torch.where(totals == 0, 0, sums / totals)


def _read_table(data: np.ndarray) -> pa.Table:
    table = pa.ipc.open_stream(pa.py_buffer(data)).read_all()
    table.validate(full=True)
    return table
