"""Measure how well one column predicts a label, without fitting a model."""

from typing import NamedTuple

import numpy as np

_MAX_CLASSES = 10


class Link(NamedTuple):
    # The share of the label's variance that the column explains, out of fold.
    explained: float
    # How many standard errors that is from chance.
    z_score: float


def ranks(values: np.ndarray) -> np.ndarray:
    """Return each value's rank, scaled to lie between 0 and 1. Equal values share one."""
    _, positions, counts = np.unique(values, return_inverse=True, return_counts=True)
    return ((np.cumsum(counts) - counts / 2) / len(values))[positions]


def label_targets(labels: np.ndarray, are_classes: bool) -> np.ndarray:
    """Return [rows, k] numbers to predict: the most frequent classes, or else the labels' ranks."""
    if not are_classes:
        return ranks(labels)[:, None]  # So that a few outliers decide nothing.
    classes, counts = np.unique(labels, return_counts=True)
    most_frequent = classes[np.argsort(-counts, kind="stable")[:_MAX_CLASSES]]
    return (labels[:, None] == most_frequent).astype(np.float64)


def most_common(values: np.ndarray) -> np.generic:
    distinct, counts = np.unique(values, return_counts=True)
    return distinct[counts.argmax()]


def quantile_bins(numbers: np.ndarray, count: int) -> np.ndarray:
    """Return each number's bin. The most common number has its own, since it may be most rows."""
    is_other = numbers != most_common(numbers)
    bins = np.full(len(numbers), count)
    bins[is_other] = ranks(numbers[is_other]) * count
    return bins


def without_group_means(groups: np.ndarray, targets: np.ndarray) -> np.ndarray:
    sums, sizes = _group_sums(groups, targets)
    return targets - sums / sizes


def group_link(groups: np.ndarray, targets: np.ndarray, prior_rows: float = 5) -> Link:
    """Predict each row's targets by the mean of the other rows of its group.

    That mean is pulled towards the mean of all rows, as if by `prior_rows` more rows.
    """
    centred = targets - targets.mean(axis=0)
    sums, sizes = _group_sums(groups, centred)
    predicted = (sums - centred) / (sizes - 1 + prior_rows)
    scale = np.linalg.norm(predicted) * np.linalg.norm(centred)
    covariance = (predicted * centred).sum()
    if scale < 1e-9 or covariance <= 0:
        return Link(0.0, 0.0)
    correlation = float(covariance / scale)
    # Each pair of rows counts twice, once for either row.
    return Link(correlation**2, correlation * float(np.sqrt(centred.size / 2)))


def _group_sums(groups: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each row, return the sum of its group's targets, and its group's size."""
    _, positions, counts = np.unique(groups, return_inverse=True, return_counts=True)
    sums = np.column_stack([np.bincount(positions, column) for column in targets.T])
    return sums[positions], counts[positions, None]
