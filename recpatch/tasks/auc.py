"""Exact AUC and PR-AUC over all ranks. No rank gathers the others' rows.

A histogram would be cheaper, but is far off wherever scores crowd together, as they do when
positives are rare.
"""

import numpy as np
import torch

from recpatch.distributed.collectives import send_rows, stack_over_ranks, sum_over_ranks
from recpatch.distributed.groups import Group, group_size

_SAMPLES_PER_RANK = 64


class ScoreOrder:
    """Rows sorted by key and score. The methods take one weight a row, or a matrix of several."""

    def __init__(
        self, scores: np.ndarray, labels: np.ndarray, keys: np.ndarray | None = None
    ) -> None:
        self._order = np.argsort(scores) if keys is None else np.lexsort([scores, keys])
        self._labels = labels[self._order].astype(np.float64)
        starts_key = np.arange(len(scores)) == 0
        if keys is not None:
            starts_key = _starts_run(keys[self._order])
        self._ties = np.flatnonzero(starts_key | _starts_run(scores[self._order]))
        self._key_starts = np.flatnonzero(starts_key[self._ties])
        self._key_of_tie = np.cumsum(starts_key[self._ties]) - 1

    def by_score(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the weight of the positives and of the negatives at each key and score."""
        weights = weights[..., self._order]
        positives, negatives = weights * self._labels, weights * (1 - self._labels)
        if len(self._ties) == len(self._order):
            return positives, negatives
        return (
            np.add.reduceat(positives, self._ties, axis=-1),
            np.add.reduceat(negatives, self._ties, axis=-1),
        )

    def grouped_auc_sums(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Over the keys that have both classes, sum the AUC times the weight, and the weight."""
        positives, negatives = self.by_score(weights)
        below = negatives.cumsum(axis=-1) - negatives
        below -= below[..., self._key_starts][..., self._key_of_tie]
        wins, positives, negatives = (
            np.add.reduceat(values, self._key_starts, axis=-1)
            for values in (positives * (below + negatives / 2), positives, negatives)
        )
        pairs = positives * negatives
        sizes = (positives + negatives) * (pairs > 0)
        return (wins / np.where(pairs > 0, pairs, 1) * sizes).sum(axis=-1), sizes.sum(axis=-1)


def area_sums(
    positives: np.ndarray,
    negatives: np.ndarray,
    negatives_below: float = 0.0,
    positives_above: float = 0.0,
    negatives_above: float = 0.0,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the pairs that a positive wins, a tie as half, and the positives' summed precision.

    The arrays are by rising score. The other arguments are the weight of rows outside their range.
    """
    wins = positives * (negatives_below + negatives.cumsum(axis=-1) - negatives / 2)
    found = positives_above + positives[..., ::-1].cumsum(axis=-1)[..., ::-1]
    chosen = found + negatives_above + negatives[..., ::-1].cumsum(axis=-1)[..., ::-1]
    precisions = positives * found / np.where(chosen > 0, chosen, 1)
    return wins.sum(axis=-1), precisions.sum(axis=-1)


def auc_and_pr_auc(
    scores: torch.Tensor, labels: torch.Tensor, weights: torch.Tensor, group: Group
) -> tuple[float | None, float | None]:
    """They are None unless both classes occur. Every rank must call this."""
    # Each rank takes a range of scores, so ties stay together.
    owners = torch.bucketize(scores, _range_bounds(scores, group))
    received = send_rows(torch.stack([scores, labels, weights], dim=1), owners, group).numpy()
    positives, negatives = ScoreOrder(received[:, 0], received[:, 1]).by_score(received[:, 2])
    local = torch.tensor([positives.sum(), negatives.sum()], dtype=torch.float64)
    by_rank = stack_over_ranks(local, group)
    rank = torch.distributed.get_rank(group) if len(by_rank) > 1 else 0
    below, above = by_rank[:rank].sum(dim=0).tolist(), by_rank[rank + 1 :].sum(dim=0).tolist()
    sums = torch.tensor(np.array(area_sums(positives, negatives, below[1], *above)))
    wins, precisions = sum_over_ranks(sums, group).tolist()
    all_positives, all_negatives = by_rank.sum(dim=0).tolist()
    if not (all_positives and all_negatives):
        return None, None
    return wins / (all_positives * all_negatives), precisions / all_positives


def grouped_auc(
    keys: torch.Tensor,
    scores: torch.Tensor,
    labels: torch.Tensor,
    weights: torch.Tensor,
    group: Group,
) -> float | None:
    """Return the mean AUC of the keys that have both classes, weighted by their rows."""
    owners = owners_of(keys, group)
    values = send_rows(torch.stack([scores, labels, weights], dim=1), owners, group).numpy()
    order = ScoreOrder(values[:, 0], values[:, 1], send_rows(keys, owners, group).numpy())
    sums = torch.tensor(np.array(order.grouped_auc_sums(values[:, 2])))
    total, weight = sum_over_ranks(sums, group).tolist()
    return total / weight if weight else None


def owners_of(keys: torch.Tensor, group: Group) -> torch.Tensor:
    """Choose a rank for each key, so that all rows of a key can meet there."""
    return keys % 1_000_003 % group_size(group)


def _range_bounds(scores: torch.Tensor, group: Group) -> torch.Tensor:
    """Choose each rank's range of scores from a sample. Only the work's balance depends on it."""
    sample = scores.new_zeros(_SAMPLES_PER_RANK)
    if len(scores):
        sample = scores[torch.arange(_SAMPLES_PER_RANK) * len(scores) // _SAMPLES_PER_RANK]
    samples = stack_over_ranks(sample, group).flatten().sort().values
    return samples[_SAMPLES_PER_RANK::_SAMPLES_PER_RANK].contiguous()


def _starts_run(values: np.ndarray) -> np.ndarray:
    starts = np.ones(len(values), bool)
    starts[1:] = values[1:] != values[:-1]
    return starts
