"""An embedding lookup in plain PyTorch."""

from dataclasses import dataclass
from typing import Any

import torch
from torchrec import KeyedJaggedTensor


@dataclass(frozen=True)
class PlainBags:
    """One feature of a batch, on the CPU."""

    ids: torch.Tensor
    lengths: torch.Tensor
    weights: torch.Tensor

    @classmethod
    def of(cls, features: KeyedJaggedTensor, name: str, weighted: bool) -> "PlainBags":
        jagged = features[name]
        ids, lengths = jagged.values().cpu().long(), jagged.lengths().cpu().long()
        has_weights = weighted and jagged.weights_or_none() is not None
        weights = jagged.weights().detach().cpu().float() if has_weights else torch.ones(len(ids))
        if not features.variable_stride_per_key():
            return cls(ids, lengths, weights)
        keys, inverse = features.inverse_indices()
        rows = inverse[keys.index(name)].cpu().long()
        starts, lengths = (lengths.cumsum(0) - lengths)[rows], lengths[rows]
        shifts = (starts - (lengths.cumsum(0) - lengths)).repeat_interleave(lengths)
        picked = shifts + torch.arange(len(shifts))
        return cls(ids[picked], lengths, weights[picked])

    def pool(self, vectors: torch.Tensor, config: Any) -> torch.Tensor:
        """`vectors` has a row for each id."""
        if not hasattr(config, "pooling"):
            return vectors
        bags = torch.arange(len(self.lengths)).repeat_interleave(self.lengths)
        empty = vectors.new_zeros(len(self.lengths), vectors.shape[1])
        sums = empty.index_add(0, bags, vectors * self.weights[:, None])
        if config.pooling.name == "SUM":
            return sums
        totals = torch.zeros(len(self.lengths)).index_add(0, bags, self.weights)
        return sums / totals.masked_fill(totals == 0, torch.inf)[:, None]
