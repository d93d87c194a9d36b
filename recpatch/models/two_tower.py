"""Two towers (Yi et al., 2019): one vector for the query and one for the item."""

import torch
from torch import nn

from recpatch.models.interface import ModelInputs, ModelSpec
from recpatch.models.layers import MLP
from recpatch.models.weight_labels import (
    feature_labels,
    label_linear,
)


class TwoTower(nn.Module):
    def __init__(
        self,
        spec: ModelSpec,
        item_features: list[str],
        hidden: list[int],
        dropout: float,
        temperature: float,
        batch_norm: bool = False,
    ) -> None:
        super().__init__()
        item_side = {spec.item, *item_features}
        query_side = {*spec.embedding_dims, *spec.numbers} - item_side
        item_spec = spec.items or spec
        options = item_spec.embedding_dims[spec.item], hidden, dropout, batch_norm
        self.query_tower = _Tower(spec, query_side, *options)
        self.item_tower = _Tower(item_spec, item_side, *options)
        self.temperature = temperature
        self._rows_have_items = spec.items is None

    def encode_items(self, inputs: ModelInputs) -> torch.Tensor:
        return self.item_tower(inputs)

    def forward(self, inputs: ModelInputs) -> dict[str, torch.Tensor]:
        """A query's dot product with an item's vector is their cosine over the temperature."""
        outputs = {"queries": self.query_tower(inputs) / self.temperature}
        if self._rows_have_items:
            outputs["items"] = self.encode_items(inputs)
        return outputs


class _Tower(nn.Module):
    def __init__(
        self,
        spec: ModelSpec,
        features: set[str],
        output_width: int,
        hidden: list[int],
        dropout: float,
        batch_norm: bool,
    ) -> None:
        super().__init__()
        self.ids = [name for name in spec.embedding_dims if name in features]
        self.numbers = [index for index, name in enumerate(spec.numbers) if name in features]
        width = sum(spec.embedding_dims[name] for name in self.ids) + len(self.numbers)
        self.body = MLP(width, hidden, dropout, batch_norm=batch_norm)
        self.head = nn.Linear(self.body.width, output_width)
        label_linear(self.head, self.body.label_inputs(feature_labels(spec, features)))

    def forward(self, inputs: ModelInputs) -> torch.Tensor:
        # A list as an index would be copied to a GPU, which waits for the GPU.
        numbers = (inputs.numbers[:, index : index + 1] for index in self.numbers)
        parts = [*(inputs.embeddings[name] for name in self.ids), *numbers]
        return nn.functional.normalize(self.head(self.body(torch.cat(parts, dim=1))).float(), dim=1)
