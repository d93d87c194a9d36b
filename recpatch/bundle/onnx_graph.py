"""A ranking model as one function of padded tensors, which is what ONNX can hold."""

import numpy as np
import torch
from torch import nn

from recpatch.bundle.scorer import Scorer
from recpatch.data.batch import NO_ID, Batch
from recpatch.models.interface import ModelInputs, Sequence


def feeds(scorer: Scorer, batch: Batch) -> dict[str, np.ndarray]:
    """For each feature its table's rows, [rows, ids], with -1 after the last."""
    config, spec, found = scorer.config, scorer.objective.spec, {}
    for name in spec.embedding_dims:
        length = spec.sequences[name].max_length if name in spec.sequences else 1
        if name in bag_features(scorer):
            length = max(1, int(batch.feature(name)[1].max()))
        ids = batch.padded(name, length)
        rows = scorer.tables[config.table_of(name)].rows_of(ids)
        found[f"ids/{name}"] = rows.masked_fill(ids == NO_ID, -1)
        if getattr(config.features[name], "weights", None) and batch.id_weights is not None:
            weights = batch.id_weights.split(batch.ids_per_key)[batch.keys.index(name)]
            found[f"weights/{name}"] = torch.zeros(ids.shape).masked_scatter(ids != NO_ID, weights)
    if spec.numbers:
        found["numbers"] = batch.numbers
    return {name: values.numpy() for name, values in found.items()}


def bag_features(scorer: Scorer) -> list[str]:
    """Those whose number of ids is free."""
    return [name for name, feature in scorer.config.id_features.items() if feature.has_bags]


class Graph(nn.Module):
    def __init__(self, scorer: Scorer, input_names: list[str]) -> None:
        super().__init__()
        config, self._spec, self._names = scorer.config, scorer.objective.spec, input_names
        self.model, self.tables = scorer.objective.model, nn.ModuleList(scorer.tables.values())
        owners = {name: config.table_of(name) for name in self._spec.embedding_dims}
        self._tables = {name: list(scorer.tables).index(owner) for name, owner in owners.items()}
        self._means = {
            n for n, owner in owners.items() if config.id_features[owner].pooling == "mean"
        }

    def forward(self, *values: torch.Tensor) -> tuple[torch.Tensor, ...]:
        given, embeddings, sequences = dict(zip(self._names, values, strict=True)), {}, {}
        for name, table in self._tables.items():
            rows = given[f"ids/{name}"]
            weights = (rows >= 0).float() * given.get(f"weights/{name}", 1)
            vectors = self.tables[table](rows.clamp(min=0)) * weights[:, :, None]
            embeddings[name] = vectors.sum(dim=1)
            if name in self._means or name in self._spec.sequences:
                total = weights.sum(dim=1, keepdim=True)
                embeddings[name] = torch.where(total == 0, 0.0, embeddings[name] / total)
            if name in self._spec.sequences:
                sequences[name] = Sequence(vectors, rows >= 0)
        numbers = given["numbers"] if "numbers" in given else values[0][:, :0].float()
        outputs = self.model(ModelInputs(embeddings, numbers, sequences))
        scores = ((outputs[name].reshape(-1), task) for name, task in self._spec.tasks.items())
        return tuple(score.sigmoid() if task.type == "binary" else score for score, task in scores)
