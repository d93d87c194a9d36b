"""Exact AUC and PR-AUC over all ranks. No rank gathers the others' rows.

A histogram would be cheaper, but is far off wherever scores crowd together, as they do when
positives are rare.
"""

import math
from typing import Any

import numpy as np
import torch

from recpatch.distributed.exchange import (
    all_gather_json,
    route_to,
    send_rows,
    stack_over_ranks,
    sum_over_ranks,
)
from recpatch.distributed.groups import Group, RankGroup, global_rank, group_size, members, on_cpu

_SAMPLES_PER_RANK = 64


def global_auc(scores: Any, labels: Any, weights: Any = None, group: Group = None) -> float:
    """Compute the exact area under the ROC curve of all ranks' rows together.

    The mean of the ranks' own AUCs is another number. Every rank of `group` must call this, with
    any number of rows, none included. It also works without a process group.

    Args:
        scores: One for each of this rank's rows, as a tensor on any device, an array or a list.
            Logits do as well as probabilities. A tie counts as half.
        labels: 1 or True for each positive, and 0 or False for each negative.
        weights: How often each row counts. The default is once.
        group: The process group. The default is all ranks.

    Returns:
        The same number on every rank. It is NaN unless both classes occur.

    Raises:
        ValueError: On every rank, if on any the lengths differ, a score is NaN, a label is neither
            0 nor 1, or a weight is negative or not finite. Also if this rank is not in `group`.
    """
    ranks, group = members(group), on_cpu(group)
    problem = None
    try:
        columns = _checked_columns(scores, labels, weights)
    except ValueError as error:
        problem = str(error)
    for rank, reported in zip(ranks, all_gather_json(problem, group), strict=True):
        if reported:
            raise ValueError(f"global_auc on rank {rank}: {reported}")
    auc, _ = auc_and_pr_auc(*columns, group)
    return math.nan if auc is None else auc


def _checked_columns(
    scores: Any, labels: Any, weights: Any
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    scores, labels = _as_column("scores", scores), _as_column("labels", labels)
    weights = torch.ones_like(scores) if weights is None else _as_column("weights", weights)
    for name, column in (("labels", labels), ("weights", weights)):
        if len(column) != len(scores):
            raise ValueError(f"there are {len(scores)} scores and {len(column)} {name}")
    for rule, column, holds in (
        ("a score must be a number", scores, ~scores.isnan()),
        ("a label must be 0 or 1", labels, (labels == 0) | (labels == 1)),
        ("a weight must be finite and at least 0", weights, (weights >= 0) & weights.isfinite()),
    ):
        if not holds.all():
            raise ValueError(f"{rule}, not {float(column[~holds][0]):g}")
    return scores, labels, weights


def _as_column(name: str, values: Any) -> torch.Tensor:
    try:
        if not isinstance(values, torch.Tensor):
            values = torch.from_numpy(np.asarray(values).astype(np.float64, casting="same_kind"))
        column = values.detach().cpu().double()
    except (RuntimeError, TypeError, ValueError):
        raise ValueError(f"{name} must be numbers, not {values!r:.80}") from None
    if column.numel() and column.squeeze().dim() > 1:
        raise ValueError(f"{name} must have one value a row, not the shape {list(column.shape)}")
    return column.flatten()


class ScoreOrder:
    """Rows sorted by key and score. The methods take one weight a row."""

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
        weights = weights[self._order]
        positives, negatives = weights * self._labels, weights * (1 - self._labels)
        if len(self._ties) == len(self._order):
            return positives, negatives
        return (
            np.add.reduceat(positives, self._ties, axis=-1),
            np.add.reduceat(negatives, self._ties, axis=-1),
        )

    def grouped_auc_terms(self, weights: np.ndarray) -> np.ndarray:
        """Return each key's weight, and its AUC times that, or zeros unless it has both classes."""
        positives, negatives = self.by_score(weights)
        below = negatives.cumsum(axis=-1) - negatives
        below -= below[self._key_starts][self._key_of_tie]
        wins, positives, negatives = (
            np.add.reduceat(values, self._key_starts, axis=-1)
            for values in (positives * (below + negatives / 2), positives, negatives)
        )
        pairs = positives * negatives
        sizes = (positives + negatives) * (pairs > 0)
        return np.column_stack([sizes, wins / np.where(pairs > 0, pairs, 1) * sizes])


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
    rows = _sum_ties(torch.stack([scores, weights * labels, weights * (1 - labels)], dim=1))
    if group_size(group) > 1:
        # Each rank takes a range of scores, so ties stay together.
        distinct = rows[:, 0].contiguous()
        owners = range_owners(distinct, group)
        rows = _sum_ties(send_rows(rows, owners, group))
    _, positives, negatives = rows.numpy().T
    local = torch.tensor([positives.sum(), negatives.sum()], dtype=torch.float64)
    by_rank = stack_over_ranks(local, group)
    rank = members(group).index(global_rank())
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
    send = route_to(owners_of(keys, group), group)
    values = send(torch.stack([scores, labels, weights], dim=1)).numpy()
    order = ScoreOrder(values[:, 0], values[:, 1], send(keys).numpy())
    sums = torch.tensor(order.grouped_auc_terms(values[:, 2]).sum(axis=0))
    weight, total = sum_over_ranks(sums, group).tolist()
    return total / weight if weight else None


def owners_of(keys: torch.Tensor, group: Group) -> torch.Tensor:
    """Choose a rank for each key, so that all rows of a key can meet there."""
    return keys % 1_000_003 % group_size(group)


def range_owners(in_order: torch.Tensor, group: Group) -> torch.Tensor:
    """Choose a rank for each of these sorted values, so that each rank gets one range of all."""
    values = in_order.double()
    return torch.searchsorted(_range_bounds(values, group), values)


def count_before(count: int, group: Group) -> tuple[int, int]:
    """Return the sum of the earlier ranks' counts, and of all. Every rank must call this."""
    counts = stack_over_ranks(torch.tensor(count), group).tolist()
    return sum(counts[: RankGroup(group).rank]), sum(counts)


def places_over_ranks(keys: np.ndarray, group: Group) -> tuple[np.ndarray, int]:
    """Return each key's place among the distinct keys of all ranks, and the number of those."""
    own, of_keys = np.unique(keys, return_inverse=True)
    sent = torch.from_numpy(np.column_stack([own, np.full(len(own), RankGroup(group).rank)]))
    received = send_rows(sent, range_owners(sent[:, 0], group), group)
    distinct, places = np.unique(received[:, 0].numpy(), return_inverse=True)
    first, total = count_before(len(distinct), group)
    answers = send_rows(torch.from_numpy(first + places), received[:, 1], group)
    return answers.numpy()[of_keys], total


def _sum_ties(rows: torch.Tensor) -> torch.Tensor:
    """Sort rows by their first column, the score, and add up the rest of those that tie."""
    ordered = rows.numpy().take(rows.numpy()[:, 0].argsort(), axis=0)
    starts = np.flatnonzero(_starts_run(ordered[:, 0]))
    if len(starts) < len(ordered):
        sums = np.add.reduceat(ordered[:, 1:], starts)
        ordered = np.column_stack([ordered[starts, 0], sums])
    return torch.from_numpy(ordered)


def _range_bounds(scores: torch.Tensor, group: Group) -> torch.Tensor:
    """Cut all ranks' sorted `scores` into ranges of about equally many, from a sample of them."""
    sample = scores.new_zeros(_SAMPLES_PER_RANK)
    if len(scores):
        sample = scores[torch.arange(_SAMPLES_PER_RANK) * len(scores) // _SAMPLES_PER_RANK]
    weighted = torch.stack([sample, torch.full_like(sample, len(scores))], dim=1)
    samples, counts = _sum_ties(stack_over_ranks(weighted, group).flatten(0, 1)).T
    shares = counts.sum() * torch.arange(1, group_size(group), device="cpu") / group_size(group)
    return samples[torch.searchsorted(counts.cumsum(0), shares)]


def _starts_run(values: np.ndarray) -> np.ndarray:
    starts = np.ones(len(values), bool)
    starts[1:] = values[1:] != values[:-1]
    return starts
