import numpy as np
import pytest
import torch
from scipy.special import expit
from scipy.stats import t
from sklearn import metrics

from recpatch.read.ids import MISSING
from recpatch.tasks.evaluation import difference_margins, t_quantile
from recpatch.tasks.metrics import BinaryMetrics, RegressionMetrics
from recpatch.tasks.own_metric import OwnMetric, TaskMetrics
from tests.support.ranks import on_ranks


def binary(logits, labels, groups=None, weights=None):
    metric = BinaryMetrics(grouped=groups is not None)
    columns = logits, labels, groups, weights
    metric.update(*(None if column is None else torch.from_numpy(column) for column in columns))
    return metric


def draw_users(random, count):
    """Each model misjudges each user in its own way, so a user's rows are not independent."""
    users = np.arange(count).repeat(random.integers(1, 30, count))
    truth = random.normal(size=count)[users] + random.normal(size=len(users)) - 0.5
    labels = random.random(len(users)) < expit(truth)
    a, b = (truth + spread * random.normal(size=count)[users] for spread in (1.2, 0.9))
    return users, binary(a, labels), binary(b, labels)


def margins_of(a, b, users):
    return difference_margins(a, b, users, np.arange(len(users)), None)


def shares_covered(trials, user_count, by_user):
    """By metric, return how often the interval holds the difference over all users there are."""

    def differences(a, b):
        of_a, of_b = a.compute(None), b.compute(None)
        return {name: of_b[name] - of_a[name] for name in ("auc", "pr_auc", "logloss")}

    random = np.random.default_rng(0)
    truth = differences(*draw_users(random, 50_000)[1:])
    covered = dict.fromkeys(truth, 0)
    for _ in range(trials):
        users, a, b = draw_users(random, user_count)
        margins = margins_of(a, b, users if by_user else np.full(len(users), MISSING))
        for name, difference in differences(a, b).items():
            covered[name] += abs(difference - truth[name]) <= margins[name]
    return {name: count / trials for name, count in covered.items()}


@pytest.mark.slow
def test_the_interval_covers_the_truth_about_95_times_in_100_even_with_few_users():
    (by_user,) = on_ranks(0, shares_covered, 1000, 15, True, deadline_s=300)
    # Three standard errors of a share of 0.95 in 1,000 trials.
    assert by_user == pytest.approx(dict.fromkeys(by_user, 0.95), abs=0.021)


def test_resampling_rows_would_cover_it_far_less_often():
    (by_row,) = on_ranks(0, shares_covered, 100, 15, False)
    assert by_row["logloss"] < 0.85


def test_a_resample_has_the_metrics_of_its_repeated_rows():
    random = np.random.default_rng(0)
    units, labels = random.integers(30, size=400), random.random(400) < 0.4
    logits, weights = (random.normal(size=400) + labels).round(1), random.random(400)
    groups = np.where(random.random(400) < 0.1, MISSING, units)
    counts = random.integers(3, size=(2, 30)).astype(np.float64)

    def make(rows):
        regression = RegressionMetrics()
        tensors = [torch.from_numpy(column[rows]) for column in (logits, labels, weights)]
        regression.update(*tensors[:2], None, tensors[2])
        own = OwnMetric("key", "own", metrics.roc_auc_score)
        own.update(*tensors[:2], None, tensors[2], torch.arange(len(rows)))
        return binary(logits[rows], labels[rows], groups[rows], weights[rows]), regression, own

    def check():
        for index, metric in enumerate(make(np.arange(400))):
            resampled = metric.resampler(units, 30)(counts)
            for number, of_units in enumerate(counts.astype(int)):
                expected = make(np.arange(400).repeat(of_units[units]))[index].compute(None)
                assert {name: of[number] for name, of in resampled.items()} == pytest.approx(
                    expected
                )

    on_ranks(0, check)


def margins_of_shares(rank, ranks):
    """The second of three ranks has no rows. Groups are items, which tear users apart."""
    random, count = np.random.default_rng(0), 4000
    users = np.where(random.random(count) < 0.1, MISSING, random.integers(1500, size=count) << 50)
    labels, items = random.random(count) < 0.4, random.integers(50, size=count)
    rows = np.split(np.arange(count), [2500, 2500][: ranks - 1])[rank]
    pair = []
    for logits in (random.normal(size=(2, count)) + labels).round(2)[:, rows]:
        own = {"whole": lambda labels, scores: scores[::2].mean(), "by_user": np.dot}
        task = TaskMetrics("task", binary(logits, labels[rows], items[rows]), own)
        columns = [torch.from_numpy(of) for of in (logits, labels[rows], users[rows], rows)]
        task.own["whole"].update(*columns[:2], None, None, columns[3])
        task.own["by_user"].update(*columns[:3], None, columns[3])
        pair.append(task)
    return difference_margins(*pair, users[rows], rows, None)


def test_ranks_that_keep_their_own_rows_give_the_margins_of_one():
    (alone,) = on_ranks(0, margins_of_shares, 0, 1)
    assert {"auc", "grouped_auc", "whole", "by_user"} < alone.keys()
    together, *_ = on_ranks(3, lambda: margins_of_shares(torch.distributed.get_rank(), 3))
    assert together == pytest.approx(alone, rel=1e-9)


def test_binned_scores_give_the_spread_of_sklearns_exact_areas():
    random = np.random.default_rng(0)
    units, labels = random.integers(200, size=20_000), random.random(20_000) < 0.2
    a = random.normal(size=20_000) + labels
    b = a + 0.1 * random.normal(size=20_000)
    counts = random.poisson(size=(20, 200)).astype(np.float64)
    of_a, of_b = (binary(logits, labels).resampler(units, 200)(counts) for logits in (a, b))
    oracles = {"auc": metrics.roc_auc_score, "pr_auc": metrics.average_precision_score}
    for name, oracle in oracles.items():
        exact = [[oracle(labels, s, sample_weight=of[units]) for of in counts] for s in (a, b)]
        spread = np.std(of_b[name] - of_a[name])
        assert spread == pytest.approx(np.diff(exact, axis=0).std(), rel=0.1)


def test_many_users_are_pooled_without_changing_the_interval():
    random = np.random.default_rng(0)
    users, errors = np.arange(20_000).repeat(2), random.normal(size=(2, 20_000))
    a, b = RegressionMetrics(), RegressionMetrics()
    for metric, of_users in zip((a, b), errors):
        metric.update(torch.from_numpy(of_users[users]), torch.zeros(len(users)), None)
    standard_error = np.std(abs(errors[1]) - abs(errors[0])) / 20_000**0.5
    assert margins_of(a, b, users)["mae"] == pytest.approx(1.96 * standard_error, rel=0.1)


def test_a_grouped_metric_of_ones_own_is_resampled_only_if_each_group_has_one_user():
    def resampled(units):
        own = OwnMetric("key", "own", lambda labels, _: labels.mean() or None)
        labels = torch.tensor([1.0, 1, 0, 1, 0, 0])
        own.update(labels, labels, torch.tensor([7, 7, 8, 8, 9, 9]), None, torch.arange(6))
        return own.resampler(np.array(units), 2)(np.array([[1.0, 3.0]]))

    assert on_ranks(0, resampled, [0, 0, 1, 1, 1, 1]) == [{"own": [(1 + 3 * 0.5) / 4]}]
    assert on_ranks(0, resampled, [0, 0, 0, 1, 1, 1]) == [{}]


@pytest.mark.parametrize("degrees_of_freedom", [8, 30, 400])
def test_the_quantile_is_students(degrees_of_freedom):
    assert t_quantile(degrees_of_freedom) == pytest.approx(
        t.ppf(0.975, degrees_of_freedom), abs=0.006
    )
