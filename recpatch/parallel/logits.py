"""One rank's share of the logits over a vocabulary, a chunk at a time."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from recpatch.distributed.rank_group import RankGroup
from recpatch.parallel.collectives import copy_to_ranks, gather_rows

CHUNK_SIZE = 2**20
_CHUNK_ROWS = 512


@dataclass(frozen=True)
class Shares:
    """How the vocabulary and, if each rank has its own, the batch lie over the ranks."""

    team: RankGroup
    words: list[int]
    rows: list[int] | None

    @classmethod
    def agree(
        cls, team: RankGroup, weight: torch.Tensor, rows: int, per_rank_batch: bool
    ) -> "Shares":
        words, all_rows = team.all_gather_ints(len(weight), rows)
        if not per_rank_batch and len(set(all_rows)) > 1:
            raise ValueError(f"the ranks have {all_rows} rows; is per_rank_batch missing?")
        return cls(team, words, all_rows if per_rank_batch else None)

    @property
    def first_word(self) -> int:
        return sum(self.words[: self.team.rank])

    def all_rows(self, values: torch.Tensor) -> torch.Tensor:
        if self.rows is None:
            return copy_to_ranks(values, self.team)
        return gather_rows(values, self.team, self.rows)

    def all_pairs(
        self, pairs: tuple[torch.Tensor, torch.Tensor] | None, device: torch.device
    ) -> torch.Tensor | None:
        """[pairs, 2] of a row among all ranks' rows and a word of this rank's."""
        stacked = torch.zeros(0, 2, dtype=torch.int64, device=device)
        stacked = stacked if pairs is None else torch.stack([part.long() for part in pairs], dim=1)
        if self.rows is not None:
            strays = (stacked[:, 0] < 0) | (stacked[:, 0] >= self.rows[self.team.rank])
            counts, stray_counts = self.team.all_gather_ints(len(stacked), int(strays.sum()))
            if any(stray_counts):
                raise IndexError("exclude names a row that its rank does not have")
            stacked[:, 0] += sum(self.rows[: self.team.rank])
            stacked = gather_rows(stacked, self.team, counts)
        if not len(stacked):
            return None
        stacked[:, 1] -= self.first_word
        return stacked[(stacked[:, 1] >= 0) & (stacked[:, 1] < self.words[self.team.rank])]

    def own_rows(self, values: torch.Tensor) -> torch.Tensor:
        return values if self.rows is None else values.split(self.rows)[self.team.rank]


def chunks(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    chunk_size: int,
    excluded: torch.Tensor | None = None,
) -> Iterator[tuple[slice, slice, torch.Tensor]]:
    """The rows, the words and the logits of each chunk, which are the caller's to overwrite."""
    if chunk_size < 1:
        raise ValueError(f"chunk_size must be at least 1, not {chunk_size}")
    height = max(1, min(len(hidden), _CHUNK_ROWS, chunk_size))
    width, dtype = max(1, chunk_size // height), working_dtype(weight)
    for first_word in range(0, len(weight), width):
        words = slice(first_word, min(first_word + width, len(weight)))
        vectors = weight[words].to(dtype)
        for first_row in range(0, len(hidden), height):
            rows = slice(first_row, min(first_row + height, len(hidden)))
            with torch.autocast(hidden.device.type, enabled=False):
                logits = hidden[rows].to(dtype) @ vectors.T
            if bias is not None:
                logits += bias[words]
            if excluded is not None:
                local = excluded - excluded.new_tensor([first_row, first_word])
                inside = ((local >= 0) & (local < local.new_tensor(logits.shape))).all(dim=1)
                logits[local[inside].unbind(dim=1)] = -torch.inf
            yield rows, words, logits


def working_dtype(weight: torch.Tensor) -> torch.dtype:
    return torch.promote_types(weight.dtype, torch.float32)


def target_logits(
    hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, words: torch.Tensor
) -> torch.Tensor:
    """Each row's logit for its word, counted from this rank's first; 0 if it is another's."""
    (rows,), dtype = torch.where((words >= 0) & (words < len(weight))), working_dtype(weight)
    found = (hidden[rows].to(dtype) * weight[words[rows]].to(dtype)).sum(dim=1)
    found = found if bias is None else found + bias[words[rows]]
    return found.new_zeros(len(hidden)).index_copy(0, rows, found)
