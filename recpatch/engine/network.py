"""Tables, the dense model and the losses as the one module that TorchRec shards and pipelines."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torchrec import KeyedJaggedTensor
from torchrec.streamable import Pipelineable

from recpatch.config.schema import Config
from recpatch.data.batch import Batch
from recpatch.data.encoder import Encoder
from recpatch.engine.tables import Table, build_collections
from recpatch.models.building import build_model, checked_outputs
from recpatch.models.contract import ModelInputs, ModelSpec, TaskSpec
from recpatch.tasks.building import build_task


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


@dataclass(frozen=True)
class StepResult:
    batch: Batch
    embeddings: dict[str, torch.Tensor]
    # Both cover this rank's real rows.
    loss_sum: torch.Tensor
    outputs: dict[str, torch.Tensor]


class Objective(nn.Module):
    """The loss wraps the model, so that the model knows nothing of labels or ranks."""

    def __init__(self, config: Config, encoder: Encoder, tables: list[Table], ranks: int) -> None:
        super().__init__()
        spec = ModelSpec(
            embedding_dims={table.feature: table.width for table in tables},
            numbers=list(config.number_features),
            tasks={n: TaskSpec(t.type, *encoder.label_moments(n)) for n, t in config.tasks.items()},
        )
        self.model = build_model(config, spec)
        self.tasks: Any = nn.ModuleList(build_task(config, n, t.std) for n, t in spec.tasks.items())
        self._widths, self._ranks = spec.embedding_dims, ranks
        self._in_bf16 = config.train.precision == "bf16"

    def forward(self, looked_up: list[Any], batch: Batch) -> tuple[torch.Tensor, StepResult]:
        padded: dict[str, torch.Tensor] = {}
        for pooled in looked_up:
            padded |= pooled.wait().to_dict()
        embeddings = {name: padded[name][:, :width] for name, width in self._widths.items()}
        result = self.score(embeddings, batch)
        # TorchRec and DDP average gradients over the ranks, which this factor undoes.
        loss = result.loss_sum * (self._ranks / batch.global_rows)
        return loss, replace(result, loss_sum=result.loss_sum.detach())

    def score(self, embeddings: dict[str, torch.Tensor], batch: Batch) -> StepResult:
        with torch.autocast(batch.numbers.device.type, torch.bfloat16, enabled=self._in_bf16):
            outputs = self.model(ModelInputs(embeddings, batch.numbers))
        outputs = checked_outputs(outputs, [task.name for task in self.tasks], len(batch.numbers))

        real = slice(batch.real_rows)
        loss_sum = torch.stack(
            [
                task.weight * task.losses(outputs[task.name], labels)[real].sum()
                for task, labels in zip(self.tasks, batch.labels.T, strict=True)
            ]
        ).sum()
        detached = {name: output.detach()[real] for name, output in outputs.items()}
        return StepResult(batch, {n: e.detach() for n, e in embeddings.items()}, loss_sum, detached)


class Network(nn.Module):
    def __init__(self, config: Config, encoder: Encoder, tables: list[Table], ranks: int) -> None:
        super().__init__()
        self.tables = build_collections(tables)
        self.objective = Objective(config, encoder, tables, ranks)

    def forward(self, inputs: PipelinedBatch) -> tuple[torch.Tensor, StepResult]:
        # The pipeline traces this method to find the lookups, so it must stay this plain.
        looked_up = [
            collection(inputs.features)[0] if kind == "zch" else collection(inputs.features)
            for kind, collection in self.tables.items()
        ]
        return self.objective(looked_up, inputs.batch)
