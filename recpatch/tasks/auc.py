"""Exact AUC over all ranks, with ties counted as half. No rank gathers the others' rows.

A histogram would be cheaper, but is far off wherever scores crowd together, as they do when
positives are rare.
"""

import numpy as np
import torch

from recpatch.distributed.collectives import send_rows, stack_over_ranks, sum_over_ranks
from recpatch.distributed.groups import Group, group_size

_SAMPLES_PER_RANK = 64


def auc(scores: torch.Tensor, labels: torch.Tensor, group: Group) -> float | None:
    """Return the AUC, or None unless both classes occur. Every rank must call this."""
    # Each rank takes a range of scores, so ties stay together.
    scores = scores.double()
    owners = torch.bucketize(scores, _range_bounds(scores, group))
    scores, labels = send_rows(torch.stack([scores, labels.double()], dim=1), owners, group).T
    wins, positives, negatives = _pair_counts(np.zeros(len(scores)), scores.numpy(), labels.numpy())
    counts = torch.tensor([wins.sum(), positives.sum(), negatives.sum()], dtype=torch.float64)
    wins_within_ranks, all_positives, all_negatives = stack_over_ranks(counts, group).T
    negatives_on_lower_ranks = all_negatives.cumsum(0) - all_negatives
    pairs = float(all_positives.sum() * all_negatives.sum())
    total = float(wins_within_ranks.sum() + all_positives @ negatives_on_lower_ranks)
    return total / pairs if pairs else None


def grouped_auc(
    keys: torch.Tensor, scores: torch.Tensor, labels: torch.Tensor, group: Group
) -> float | None:
    """Return the mean AUC of the keys that have both classes, weighted by their row counts."""
    # Scores travel as their bits, since a float cannot hold a 64-bit key.
    rows = torch.stack([keys, scores.double().view(torch.int64), labels.long()], dim=1)
    keys, bits, labels = send_rows(rows, keys % 1_000_003 % group_size(group), group).T
    scores = bits.contiguous().view(torch.float64)
    wins, positives, negatives = _pair_counts(keys.numpy(), scores.numpy(), labels.numpy())
    has_both = positives * negatives > 0
    sizes = (positives + negatives)[has_both]
    weighted = (wins[has_both] / (positives * negatives)[has_both] * sizes).sum()
    total, weight = sum_over_ranks(
        torch.tensor([weighted, sizes.sum()], dtype=torch.float64), group
    )
    return float(total / weight) if weight else None


def _range_bounds(scores: torch.Tensor, group: Group) -> torch.Tensor:
    """Choose each rank's range of scores from a sample. Only the work's balance depends on it."""
    sample = scores.new_zeros(_SAMPLES_PER_RANK)
    if len(scores):
        sample = scores[torch.arange(_SAMPLES_PER_RANK) * len(scores) // _SAMPLES_PER_RANK]
    samples = stack_over_ranks(sample, group).flatten().sort().values
    return samples[_SAMPLES_PER_RANK::_SAMPLES_PER_RANK].contiguous()


def _pair_counts(
    keys: np.ndarray, scores: np.ndarray, labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each key, count the pairs that a positive wins, the positives and the negatives."""
    if not len(keys):
        return np.zeros(0), np.zeros(0), np.zeros(0)
    order = np.lexsort([scores, keys])
    keys, scores, labels = keys[order], scores[order], labels[order].astype(np.float64)
    new_key = np.concatenate([[True], keys[1:] != keys[:-1]])
    ties = np.flatnonzero(new_key | np.concatenate([[True], scores[1:] != scores[:-1]]))
    positives, negatives = np.add.reduceat(labels, ties), np.add.reduceat(1 - labels, ties)

    starts = np.flatnonzero(new_key[ties])
    below = np.cumsum(negatives) - negatives
    below -= below[starts][np.cumsum(new_key[ties]) - 1]
    wins = positives * (below + negatives / 2)
    return (
        np.add.reduceat(wins, starts),
        np.add.reduceat(positives, starts),
        np.add.reduceat(negatives, starts),
    )
