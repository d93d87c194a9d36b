"""A retrieval model: a GRU over the history, after GRU4Rec (Hidasi et al., 2016)."""

import torch
from torch import nn

from recpatch.models import ModelInputs, ModelSpec


class GRU4Rec(nn.Module):
    # Learn the next item at every position, and not only after the last.
    trains_on_windows = True

    def __init__(self, spec: ModelSpec, dropout: float = 0.2) -> None:
        super().__init__()
        (self.history,) = spec.sequences
        width = spec.embedding_dims[self.history]
        item_columns = sum(spec.items.embedding_dims.values()) + len(spec.items.numbers)
        self.item_layer = nn.Linear(item_columns, width, bias=False)
        self.start = nn.Parameter(torch.zeros(1, 1, width))
        self.dropout = nn.Dropout(dropout)
        self.gru = nn.GRU(width, width, batch_first=True)

    def encode_items(self, inputs: ModelInputs) -> torch.Tensor:
        return self.item_layer(torch.cat([*inputs.embeddings.values(), inputs.numbers], dim=1))

    def forward(self, inputs: ModelInputs) -> dict[str, torch.Tensor]:
        events = self.dropout(inputs.sequences[self.history].values)
        states, _ = self.gru(torch.cat([self.start.expand(len(events), 1, -1), events], dim=1))
        return {"queries": states}
