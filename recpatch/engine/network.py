"""Tables, the dense model and the losses as the one module that TorchRec shards and pipelines."""

import torch
from torch import nn
from torchrec import KeyedJaggedTensor
from torchrec.streamable import Pipelineable

from recpatch.data.batch import Batch
from recpatch.engine.objective import Objective, StepResult
from recpatch.engine.tables import Table, build_collections


class PipelinedBatch(Pipelineable):
    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.features = KeyedJaggedTensor(
            keys=batch.keys,
            values=batch.ids,
            lengths=batch.lengths,
            length_per_key=batch.ids_per_key,
            stride=len(batch.numbers),
        )

    def to(self, device: torch.device, non_blocking: bool) -> "PipelinedBatch":
        return self if device.type == "cpu" else PipelinedBatch(self.batch.to(device, non_blocking))

    def record_stream(self, stream: torch.Stream) -> None:
        self.features.record_stream(stream)
        for tensor in self.batch.tensors().values():
            tensor.record_stream(stream)


class Network(nn.Module):
    def __init__(self, tables: list[Table], objective: Objective) -> None:
        super().__init__()
        self.tables, self.objective = build_collections(tables), objective

    def forward(self, inputs: PipelinedBatch) -> tuple[torch.Tensor, StepResult]:
        # The pipeline traces this method to find the lookups, so it must stay this plain.
        looked_up = [
            collection(inputs.features)[0] if "zch" in kind else collection(inputs.features)
            for kind, collection in self.tables.items()
        ]
        return self.objective(looked_up, inputs.batch)
