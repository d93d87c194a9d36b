"""A bundle's model in plain PyTorch: the trainer's own classes, over tables in files."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from safetensors.torch import load_file

from recpatch.bundle import manifest as files
from recpatch.bundle.tables import StoredTable
from recpatch.data.batch import Batch, collate
from recpatch.data.features.encoder import Encoder
from recpatch.data.features.inference_encoder import InferenceEncoder
from recpatch.data.features.serving_context import Context
from recpatch.data.io.side_table import SideTable
from recpatch.data.mmap_arrays import map_arrays
from recpatch.data.rows import Rows
from recpatch.distributed.rank_group import RankGroup
from recpatch.models.inputs import are_alike, make_inputs, side_by_side
from recpatch.models.interface import ModelInputs
from recpatch.models.table_specs import describe_tables
from recpatch.models.weight_labels import own_tables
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
        self.new_rows = InferenceEncoder(
            self.encoder, sides, self.context.histories, labelled=False
        )
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            # As in training, for whatever a model draws and does not save.
            torch.default_generator.manual_seed(config.seed)
            self.objective = Objective(config, self.encoder, RankGroup(alone=True)).eval()
        described = describe_tables(config, self.encoder, self.objective.spec)
        self.tables = {
            table.feature: StoredTable(folder / files.table_file(config, table.feature))
            for table in described
        }
        # For each feature: its table, and whether and how that pools.
        self._readers = {
            name: (
                self.tables[table.feature],
                None if table.has_sequences else table.config.pooling,
            )
            for table in described
            for name in table.readers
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
            yield collate(self.config, part, len(part), len(part), training=False)

    def inputs(self, batch: Batch) -> ModelInputs:
        spec, ids, looked_up = self.objective.spec, batch.ids.numpy(), {}
        weights = None if batch.id_weights is None else batch.id_weights.numpy()
        all_lengths, end = batch.lengths.numpy().reshape(len(batch.keys), -1), 0
        are_single = (all_lengths == 1).all(axis=1).tolist()
        for name, count, lengths, is_single in zip(
            batch.keys, batch.ids_per_key, all_lengths, are_single, strict=True
        ):
            own, end = slice(end, end + count), end + count
            if name in self._readers:
                table, pooling = self._readers[name]
                looked_up[name] = vectors = table.look_up(ids[own])
                if pooling and not (is_single and weights is None):
                    own_weights = np.ones(count, np.float32) if weights is None else weights[own]
                    looked_up[name] = _pooled(vectors, lengths, own_weights, pooling == "mean")
        if are_alike(spec):
            values = torch.from_numpy(
                np.concatenate([looked_up[n] for n in spec.embedding_dims], axis=1)
            )
            return make_inputs(spec, batch, side_by_side(spec, list(spec.embedding_dims), values))
        return make_inputs(spec, batch, {n: torch.from_numpy(v) for n, v in looked_up.items()})

    def compute_item_vectors(self) -> torch.Tensor:
        """Of the item tower."""
        assert self.context.catalogue is not None
        batches = self.batches(self.context.catalogue)
        return torch.cat([self.objective.model(self.inputs(batch))["items"] for batch in batches])


def _pooled(
    vectors: np.ndarray, lengths: np.ndarray, weights: np.ndarray, is_mean: bool
) -> np.ndarray:
    pooled, has_ids = np.zeros((len(lengths), vectors.shape[1]), np.float32), lengths > 0
    if len(vectors):
        starts = (np.cumsum(lengths) - lengths)[has_ids]
        sums = np.add.reduceat(vectors * weights[:, None], starts)
        totals = np.add.reduceat(weights, starts)[:, None] if is_mean else np.float32(1)
        pooled[has_ids] = sums / np.where(totals == 0, np.inf, totals)
    return pooled


def _read_table(data: np.ndarray) -> pa.Table:
    table = pa.ipc.open_stream(pa.py_buffer(data)).read_all()
    table.validate(full=True)
    return table
