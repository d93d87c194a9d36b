"""An embedding table whose rows are split over the ranks."""

from typing import Any, Literal

import torch
from torch import nn
from torch.nn.functional import embedding

from recpatch.distributed.groups import Group
from recpatch.distributed.rank_group import RankGroup
from recpatch.parallel.base import Layout, ParallelModule
from recpatch.parallel.collectives import all_to_all, reduce_scatter, sum_over_ranks
from recpatch.parallel.initialization import draw_part
from recpatch.parallel.splitting import owners, spans, split_sizes

_MODES = ("shared", "per_rank", "sequence")


class VocabParallelEmbedding(ParallelModule):
    """`nn.Embedding`, with `weight` holding the rows from `first_row` on.

    In the mode "shared" all ranks pass the same ids, and in "per_rank" each passes its own. In
    "sequence" they pass the same ids and each gets its part of the sequence, which is the second
    dimension if `batch_first` and otherwise the first.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        *,
        device: Any = None,
        dtype: torch.dtype | None = None,
        group: Group | RankGroup = None,
        mode: Literal["shared", "per_rank", "sequence"] = "shared",
        batch_first: bool = True,
    ) -> None:
        if mode not in _MODES:
            raise ValueError(f"mode must be one of {_MODES}, not {mode!r}")
        if padding_idx is not None and not -num_embeddings <= padding_idx < num_embeddings:
            raise ValueError(f"padding_idx ({padding_idx}) is not among {num_embeddings} rows")
        super().__init__(group, sums_losses=mode != "shared")
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.padding_idx = None if padding_idx is None else padding_idx % num_embeddings
        self.max_norm, self.norm_type = max_norm, norm_type
        self.scale_grad_by_freq, self.sparse = scale_grad_by_freq, sparse
        self.mode, self.batch_first = mode, batch_first

        self._sizes = split_sizes(num_embeddings, self.team.size)
        self.first_row, rows = spans(self._sizes)[self.team.rank]
        shape = num_embeddings, embedding_dim
        self.layouts["weight"] = Layout(shape, 0, [[span] for span in spans(self._sizes)])
        self.weight = nn.Parameter(torch.empty(rows, embedding_dim, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        draw_part(self.weight, self.layouts["weight"], self.team.rank, nn.init.normal_)
        if (row := self._own_padding_row()) is not None:
            self.weight.data[row] = 0

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        if ids.is_floating_point():
            raise TypeError(f"ids must be integers, not {ids.dtype}")
        flat = ids.flatten()
        outside = flat[(flat < 0) | (flat >= self.num_embeddings)]
        if self.mode == "per_rank":
            return self._ask_owners(flat, outside).view(*ids.shape, self.embedding_dim)
        if len(outside):
            raise self._out_of_range(int(outside[0]))
        # Only owned ids reach the lookup, so no other can renormalise, count or train a row here.
        (owned,) = torch.where(owners(flat, self._sizes) == self.team.rank)
        found = self._look_up(flat[owned])
        vectors = found.new_zeros(len(flat), self.embedding_dim).index_copy(0, owned, found)
        vectors = vectors.view(*ids.shape, self.embedding_dim)
        if self.mode == "shared":
            return sum_over_ranks(vectors, self.team)
        dim = int(self.batch_first)
        if ids.dim() <= dim:
            raise ValueError(f"ids of shape {list(ids.shape)} have no sequence dimension")
        return reduce_scatter(vectors, self.team, split_sizes(ids.shape[dim], self.team.size), dim)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, mode={self.mode!r}"

    def _ask_owners(self, ids: torch.Tensor, outside: torch.Tensor) -> torch.Tensor:
        ranks = owners(ids, self._sizes).clamp(max=self.team.size - 1)
        outgoing = torch.bincount(ranks, minlength=self.team.size).tolist()
        # A bad id is shared, or the other ranks would wait for this one forever.
        incoming, (counts, firsts) = self.team.counts(
            outgoing, len(outside), int(outside[:1].sum())
        )
        for count, first in zip(counts, firsts, strict=True):
            if count:
                raise self._out_of_range(first)
        order = ranks.argsort(stable=True)
        asked = self.team.all_to_all(ids[order].long(), outgoing, incoming)
        answers = all_to_all(self._look_up(asked), self.team, incoming, outgoing)
        return answers.index_select(0, order.argsort())

    def _look_up(self, ids: torch.Tensor) -> torch.Tensor:
        options = self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse
        return embedding(ids - self.first_row, self.weight, self._own_padding_row(), *options)

    def _own_padding_row(self) -> int | None:
        row = -1 if self.padding_idx is None else self.padding_idx - self.first_row
        return row if 0 <= row < len(self.weight) else None

    def _out_of_range(self, bad_id: int) -> IndexError:
        return IndexError(f"the id {bad_id} is out of range for {self.num_embeddings} rows")
