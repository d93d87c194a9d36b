"""SASRec (Kang and McAuley, 2018): a causal transformer over a user's history."""

import torch
from torch import nn

from recpatch.models.interface import ModelInputs, ModelSpec
from recpatch.models.weight_labels import (
    label_tensors,
)
from recpatch.parallel import VocabParallelEmbedding


class SASRec(nn.Module):
    """It holds the item table itself, since the softmax needs all of it."""

    def __init__(self, spec: ModelSpec, layers: int, heads: int, dropout: float) -> None:
        super().__init__()
        ((self.history, sequence),) = spec.sequences.items()
        dim = spec.embedding_dims[spec.item]
        self.items = VocabParallelEmbedding(spec.item_count, dim, group=spec.group, mode="per_rank")
        self.items.weight.data *= 0.02
        label_tensors(self.items, weight={0: spec.item})
        # The first position has no item, and gives the query of a user without a history.
        self.positions = nn.Parameter(0.02 * torch.randn(1 + sequence.max_length, dim))
        self.entry = nn.Sequential(nn.LayerNorm(dim), nn.Dropout(dropout))
        self.blocks = nn.ModuleList(_Block(dim, heads, dropout) for _ in range(layers))
        self.exit = nn.LayerNorm(dim)

    def forward(self, inputs: ModelInputs) -> dict[str, torch.Tensor]:
        """Return a query for each prefix of the history, and this rank's part of the item table."""
        history = inputs.sequences[self.history]
        embedded = self.items(history.values[history.mask])
        vectors = embedded.new_zeros(len(history.mask), *self.positions.shape)
        vectors[:, 1:][history.mask] = embedded
        hidden = self.entry(vectors + self.positions)
        for block in self.blocks:
            hidden = block(hidden)
        return {"queries": self.exit(hidden), "items": self.items.weight}


class _Block(nn.Module):
    def __init__(self, dim: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.dropout = nn.Dropout(dropout)
        # A softmax would cancel the keys' bias, whose gradient would be rounding alone.
        self.project = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 3 * dim, bias=False))
        self.merge = nn.Linear(dim, dim)
        self.feed = nn.Sequential(
            nn.LayerNorm(dim), nn.Linear(dim, 2 * dim), nn.GELU(), nn.Linear(2 * dim, dim)
        )

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        queries, keys, values = (
            self.project(hidden).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        )
        # Padding comes last, so the causal mask also hides it from every real position.
        attended = nn.functional.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        hidden = hidden + self.dropout(self.merge(attended.transpose(1, 2).flatten(2)))
        return hidden + self.dropout(self.feed(hidden))
