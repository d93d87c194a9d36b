"""Tables, the dense model and the losses as the one module that TorchRec shards and pipelines."""

import torch
from torch import nn
from torchrec import KeyedJaggedTensor
from torchrec.streamable import Pipelineable

from recpatch.config.schema.root import Config
from recpatch.data.batch import Batch
from recpatch.models.table_specs import TableSpec
from recpatch.sharding.embedding_collections import build_collections
from recpatch.sharding.optimizers import attach_sparse_optimizer
from recpatch.tasks.objective import Objective, StepResult


class PipelinedBatch(Pipelineable):
    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.features, self.weighted_features = (
            KeyedJaggedTensor(
                batch.keys,
                batch.ids,
                weights,
                batch.lengths,
                length_per_key=batch.ids_per_key,
                stride=len(batch.numbers),
            )
            for weights in (None, batch.id_weights)
        )

    def to(self, device: torch.device, non_blocking: bool) -> "PipelinedBatch":
        return self if device.type == "cpu" else PipelinedBatch(self.batch.to(device, non_blocking))

    def record_stream(self, stream: torch.Stream) -> None:
        self.features.record_stream(stream)
        self.weighted_features.record_stream(stream)
        for tensor in self.batch.tensors().values():
            tensor.record_stream(stream)


class Network(nn.Module):
    def __init__(self, config: Config, tables: list[TableSpec], objective: Objective) -> None:
        super().__init__()
        self.tables, weights = build_collections(tables)
        self.objective = objective
        for table in tables:
            attach_sparse_optimizer(config.train, table, weights[table.name])

    def forward(self, inputs: PipelinedBatch) -> tuple[torch.Tensor, StepResult]:
        # The pipeline traces this method to find the lookups, so it must stay this plain.
        looked_up = []
        for kind, collection in self.tables.items():
            found = collection(inputs.weighted_features if "weighted" in kind else inputs.features)
            looked_up.append(found[0] if "zch" in kind else found)
        return self.objective(looked_up, inputs.batch)
