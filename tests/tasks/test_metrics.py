import numpy as np
import pytest
import torch
import torch.distributed as dist
from scipy.special import expit
from sklearn import metrics

from recpatch.tasks.metrics import BinaryMetrics, RegressionMetrics
from tests.support.ranks import on_ranks


def merged(make_metric, ranks, *columns):
    """The rows go to the ranks unevenly, and of three ranks the last gets none."""

    def compute():
        count, found = len(columns[0]), make_metric()
        bounds = {1: [0, count], 2: [0, count // 5, count], 3: [0, count // 3, count, count]}[ranks]
        for rows in np.array_split(np.arange(*bounds[dist.get_rank() :][:2]), 3):
            found.update(*(None if c is None else torch.from_numpy(c[rows]) for c in columns))
        return found.compute(None)

    first, *others = on_ranks(ranks, compute)
    assert all(other == first for other in others)
    return first


def scored(kind):
    random = np.random.default_rng(0)
    labels = random.random(200_000) < (0.001 if kind in ("rare", "crowded") else 0.3)
    noisy = random.normal(size=len(labels)) + labels
    logits = {
        "plain": noisy,
        "ties": np.round(noisy),
        "constant": np.zeros(len(labels)),
        "rare": noisy - 7,
        "crowded": noisy * 1e-5 - 7,
    }[kind]
    return logits.astype(np.float32), labels.astype(np.float32)


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("kind", ["plain", "ties", "constant", "rare", "crowded"])
def test_binary_metrics_equal_scikit_learns(kind, ranks):
    logits, labels = scored(kind)
    predicted, rate = expit(logits.astype(np.float64)), labels.mean(dtype=np.float64)
    loss = metrics.log_loss(labels, predicted)
    expected = {
        "auc": metrics.roc_auc_score(labels, logits),
        "pr_auc": metrics.average_precision_score(labels, logits),
        "logloss": loss,
        "normalized_entropy": loss / metrics.log_loss(labels, np.full(len(labels), rate)),
        "calibration": predicted.mean() / rate,
    }
    assert merged(lambda: BinaryMetrics(False), ranks, logits, labels, None) == pytest.approx(
        expected, abs=1e-9
    )


@pytest.mark.parametrize("ranks", [1, 3])
def test_grouped_auc_weighs_the_groups_that_have_both_classes(ranks):
    logits, labels = (column[:1500] for column in scored("ties"))
    keys = np.random.default_rng(1).integers(-100, 100, len(labels)) + 2**62
    keys[:50] = np.iinfo(np.int64).min
    mixed = [key for key in np.unique(keys[50:]) if len(set(labels[keys == key])) == 2]
    assert len(mixed) < len(np.unique(keys[50:])), "some group must have only one class"
    expected = np.average(
        [metrics.roc_auc_score(labels[keys == key], logits[keys == key]) for key in mixed],
        weights=[np.sum(keys == key) for key in mixed],
    )
    found = merged(lambda: BinaryMetrics(True), ranks, logits, labels, keys)
    assert found["grouped_auc"] == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("ranks", [1, 3])
def test_weighted_rows_count_as_often_as_their_weight_says(ranks):
    logits, labels = (column[:1500] for column in scored("ties"))
    keys, weights = np.random.default_rng(1).integers(0, [[50], [4]], (2, len(labels)))
    repeated = (column.repeat(weights) for column in (logits, labels, keys))
    found = merged(lambda: BinaryMetrics(True), ranks, logits, labels, keys, weights)
    assert found == pytest.approx(merged(lambda: BinaryMetrics(True), 1, *repeated), abs=1e-9)


def test_metrics_of_one_class_are_undefined():
    zeros = np.zeros(9, np.float32)
    found = merged(lambda: BinaryMetrics(True), 2, zeros, zeros, np.arange(9))
    assert found.pop("logloss") == pytest.approx(np.log(2))
    assert set(found.values()) == {None}


@pytest.mark.parametrize("ranks", [1, 3])
def test_regression_metrics_equal_scikit_learns(ranks):
    predicted, labels = np.random.default_rng(0).normal(50, 9, (2, 1000))
    expected = {
        "rmse": metrics.root_mean_squared_error(labels, predicted),
        "mae": metrics.mean_absolute_error(labels, predicted),
    }
    assert merged(RegressionMetrics, ranks, predicted, labels, None) == pytest.approx(expected)
