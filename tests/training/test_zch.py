"""ZCH tables that must evict keep the promise in the trainer."""

import pytest

from tests.support.runs import killed, train, verified

pytestmark = pytest.mark.usefixtures("one_cache")

SGD = ["train.dense_optimizer={type: sgd, lr: 0.05}", "train.sparse_optimizer={type: sgd, lr: 0.5}"]
TABLES = [
    "features.user={type: id, zch: 10, eviction: lru, evict_every: 3, init: xavier_normal}",
    "features.item={type: id, zch: 12, admit_after: 2, weights: price, pooling: mean}",
    "features.again={type: id, column: item, table: item}",
    "features.tags={type: id, separator: '|', pooling: mean, zch: 5}",
    "features.visitor={type: id, column: user, zch: 15, eviction: lru}",
    "features.liked={type: sequence, of: visitor, column: tags}",
    # 3,200 training rows: an epoch's last batch has 2, so a third rank gets none.
    "train.batch_size=82",
]


def statistics(run):
    return [record["zch"] for record in run.records("train")]


@pytest.mark.slow
@pytest.mark.parametrize("optimizers", [SGD, []], ids=["sgd", "adagrad"])
def test_fifty_losses_agree_on_other_ranks_and_plans_and_after_resuming(shop, optimizers):
    settings = [*TABLES, *optimizers, "train.max_steps=50", "train.checkpoint_every=10"]
    alone = train(shop, *settings, name="alone")
    for feature in ("user", "item", "visitor"):
        assert sum(entry[feature]["evictions"] for entry in statistics(alone)) > 0, feature

    killed(shop, *settings, "sharding={user: row_wise, item: column_wise}", ranks=2, at=22)
    moved = train(shop, *settings, "sharding={user: data_parallel, visitor: row_wise}", ranks=3)
    assert moved.losses == pytest.approx(alone.losses, abs=1e-4)
    assert statistics(moved) == statistics(alone)
    assert moved.result["test"]["clicked"] == pytest.approx(
        alone.result["test"]["clicked"], abs=1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("optimizers", "first", "then"), [(SGD, 3, 2), ([], 2, 3)], ids=["sgd", "adagrad"]
)
def test_with_dropout_batch_norm_and_l2_all_at_once(shop, optimizers, first, then):
    settings = ["features.user={type: id, zch: 10}", "features.item={type: id, zch: 12}"]
    settings += ["model.dropout=0.2", "model.batch_norm=true", "train.embedding_l2=0.001"]
    settings += ["train.batch_size=97", "train.max_steps=20", "train.checkpoint_every=10"]
    alone = train(shop, *settings, *optimizers, name="alone")
    assert sum(entry["item"]["evictions"] for entry in statistics(alone)) > 0
    # Between them, the two cases take every step on two ranks and on three.
    killed(shop, *settings, *optimizers, ranks=first, at=11)
    run = train(shop, *settings, *optimizers, ranks=then)
    assert run.losses == pytest.approx(alone.losses, abs=1e-4)


def test_verify_agrees_while_the_tables_evict(shop):
    found = verified(shop, *TABLES)
    assert found, str(found)


def test_lru_goes_on_evicting_after_a_warm_start_that_adds_a_zch_table(shop):
    settings = ["features.user={type: id, zch: 6, eviction: lru}", "train.batch_size=4"]
    old = train(shop, *settings, name="old")
    settings.append(f"train.warm_start={old.folder}")
    same = train(shop, *settings, name="same")
    added = train(shop, *settings, "features.item={type: id, zch: 50}", name="added")
    expected = [entry["user"] for entry in statistics(same)]
    assert sum(entry["evictions"] for entry in expected) > 0
    assert [entry["user"] for entry in statistics(added)] == expected
