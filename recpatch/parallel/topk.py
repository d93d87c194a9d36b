"""The best words of a vocabulary that is split over the ranks, and a given word's place."""

import torch

from recpatch.distributed.groups import Group
from recpatch.distributed.rank_group import RankGroup
from recpatch.parallel.collectives import join_parts
from recpatch.parallel.logits import CHUNK_SIZE, Shares, chunks, target_logits

Pairs = tuple[torch.Tensor, torch.Tensor]
_ID_MASK = 2**32 - 1
# Scores this close, relative to the sum of their terms, differ by rounding alone.
_TIE = 1e-6


@torch.no_grad()
def vocab_parallel_topk(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    k: int,
    bias: torch.Tensor | None = None,
    *,
    exclude: Pairs | None = None,
    group: Group | RankGroup = None,
    per_rank_batch: bool = False,
    chunk_size: int = CHUNK_SIZE,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The fp32 scores and the ids of `linear(hidden, whole_weight, whole_bias).topk(k)`.

    Of equal scores the lower id comes first. `exclude` is a pair of tensors, rows and ids, whose
    scores are to be -inf. The other arguments are those of `vocab_parallel_cross_entropy`.
    """
    team, flat = RankGroup.of(group), hidden.reshape(hidden.shape[:-1].numel(), hidden.shape[-1])
    shares = Shares.agree(team, weight, len(flat), per_rank_batch)
    if not 0 <= k <= sum(shares.words) <= _ID_MASK:
        raise ValueError(f"k ({k}) must be within the vocabulary ({sum(shares.words)}, under 2^32)")
    flat, excluded = shares.all_rows(flat), shares.all_pairs(exclude, flat.device)
    best = torch.full((len(flat), k), torch.iinfo(torch.int64).min, device=flat.device)
    for rows, words, logits in chunks(flat, weight, bias, chunk_size, excluded):
        ids = shares.first_word + torch.arange(words.start, words.stop, device=flat.device)
        best[rows] = torch.cat([best[rows], _pack(logits, ids)], dim=1).topk(k).values
    best = shares.own_rows(join_parts(best, team, [k] * team.size, 1)).topk(k).values
    scores = _flip_negatives((best >> 32).int()).view(torch.float32)
    shape = *hidden.shape[:-1], k
    return scores.view(shape), (_ID_MASK - (best & _ID_MASK)).view(shape)


def _pack(scores: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """Integers that sort by score and then by lower id, so that ties do not depend on the split."""
    bits = (scores.float() + 0.0).view(torch.int32)
    return (_flip_negatives(bits).long() << 32) | (_ID_MASK - ids)


def _flip_negatives(bits: torch.Tensor) -> torch.Tensor:
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@torch.no_grad()
def places_of_targets(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    target: torch.Tensor,
    team: RankGroup,
    exclude: Pairs | None,
) -> torch.Tensor:
    """Where each of this rank's rows puts its target, from 1. A target comes last among its ties.

    The place is infinite for a target that is negative or excluded.
    """
    shares = Shares.agree(team, weight, len(hidden), per_rank_batch=True)
    hidden, targets = shares.all_rows(hidden.float()), shares.all_rows(target)
    words, excluded = targets - shares.first_word, shares.all_pairs(exclude, hidden.device)
    vectors = weight.new_zeros(len(hidden), weight.shape[1])
    owned = (words >= 0) & (words < len(weight))
    vectors[owned] = weight[words[owned]]
    margins = _TIE * (hidden * vectors).abs().sum(dim=1)
    bars = team.reduce(target_logits(hidden, weight, None, words) - margins)

    own_pairs = torch.stack([torch.where(owned)[0], words[owned]], dim=1)
    skipped = own_pairs if excluded is None else torch.cat([own_pairs, excluded])
    ahead = torch.zeros(len(hidden), dtype=torch.float64, device=hidden.device)
    for rows, _, logits in chunks(hidden, weight, None, CHUNK_SIZE, skipped):
        # Not "at least the bar", which a NaN would pass for being ahead of nothing.
        ahead[rows] += (~(logits < bars[rows, None])).sum(dim=1)
    if excluded is not None:
        ahead[excluded[words[excluded[:, 0]] == excluded[:, 1], 0]] = torch.inf
    return shares.own_rows((team.reduce(ahead) + 1).masked_fill(targets < 0, torch.inf))
