"""SASRec and HSTU: a causal encoder over a user's history, whose states are the queries."""

from dataclasses import replace

import torch
from torch import nn

from recpatch.config.schema.sequences import EncoderType
from recpatch.models.encoders import CausalEncoder
from recpatch.models.interface import ModelInputs, ModelSpec
from recpatch.models.jagged import JaggedInputs, Tokens
from recpatch.models.layers import FeatureProjection
from recpatch.models.weight_labels import label_tensors
from recpatch.parallel import VocabParallelEmbedding


class _NextItemModel(CausalEncoder):
    """For a full softmax it holds the item table itself, since that needs all of it."""

    kind: EncoderType

    def __init__(
        self,
        spec: ModelSpec,
        layers: int,
        heads: int,
        dropout: float,
        temperature: float | None = None,
    ) -> None:
        ((history, sequence),) = spec.sequences.items()
        dim = spec.embedding_dims[history]
        items = None if spec.items else _item_table(spec, dim)
        super().__init__(self.kind, dim, sequence.max_length, layers, heads, dropout)
        self.history = history
        self.item = spec.item
        self.temperature = temperature
        self.items = items
        self.item_features = FeatureProjection.of(spec.items, dim, without=spec.item)

    def encode_items(self, inputs: ModelInputs) -> torch.Tensor:
        """An item's vector is its id's embedding, plus a projection of its features."""
        others = dict(inputs.embeddings)
        vectors = others.pop(self.item)
        if self.item_features:
            features = torch.cat([*others.values(), inputs.numbers], dim=1)
            vectors = vectors + self.item_features(features)
        return self._scaled(vectors)

    def with_own_lookups(self, inputs: JaggedInputs) -> JaggedInputs:
        """Replace ids with their vectors. Like every lookup, this stays out of a compiled graph."""
        events = inputs.events[self.history]
        if self.items is None or events.values.is_floating_point():
            return inputs
        return replace(
            inputs, events={self.history: replace(events, values=self.items(events.values))}
        )

    def forward(self, inputs: JaggedInputs) -> dict[str, torch.Tensor]:
        """Return a query for each of `Tokens`, and this rank's part of an own item table."""
        events = self.with_own_lookups(inputs).events[self.history]
        outputs, values = {}, events.values
        if self.items:
            outputs["items"] = self._scaled(self.items.weight)
            values = self._scaled(values)
        states = self.encode(values, events.times, Tokens(events.lengths, len(values)))
        if self.temperature:
            states = self._scaled(states) / self.temperature
        return {"queries": states, **outputs}

    def _scaled(self, vectors: torch.Tensor) -> torch.Tensor:
        return nn.functional.normalize(vectors.float(), eps=1e-6) if self.temperature else vectors


class SASRec(_NextItemModel):
    kind = "sasrec"


class HSTU(_NextItemModel):
    kind = "hstu"


def _item_table(spec: ModelSpec, dim: int) -> VocabParallelEmbedding:
    table = VocabParallelEmbedding(spec.item_count, dim, group=spec.group, mode="per_rank")
    table.weight.data *= 0.02
    label_tensors(table, weight={0: spec.item})
    return table
