"""`repeat`, `trend` and `where` on a retrieval task."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import logsumexp

import recpatch
from tests.support.ranks import on_ranks
from tests.support.runs import config_mistake, killed, train, verified

ITEMS = 40
BOUGHT = {"column": "action", "positive": ["cart", "buy"]}
SGD = "train.dense_optimizer={type: sgd, lr: 0.02}", "train.sparse_optimizer={type: sgd, lr: 0.1}"


def config_of(folder, log, model="sasrec", max_length=50, **task):
    log.to_csv(folder / "log.csv", index=False)
    split = {"by": "time", "column": "time", "test_from": int(0.8 * log.time.max())}
    history = {"user": "user", "time": "time"}
    past = {"type": "history", "of": "item", "max_length": max_length}
    return {
        "output_dir": str(folder / "run"),
        "data": {"root": str(folder), "train": "log.csv", "history": history, "split": split},
        "features": {"item": {"type": "id"}, "past": past},
        "tasks": {"y": {"type": "retrieval", "item": "item", "k": [1, 10], **task}},
        "model": {"type": model, "embedding_dim": 8, "dropout": 0},
        "train": {"batch_size": 16, "max_steps": 6, "log_every": 1},
    }


def shop_log(rows=400):
    """Orders of several lines, in which users come back to their items."""
    random = np.random.default_rng(0)
    users = random.integers(20, size=rows)
    is_repeat = random.random(rows) < 0.5
    items = np.where(is_repeat, users + random.integers(3, size=rows), random.zipf(1.2, rows))
    columns = {"user": users, "item": items % ITEMS, "time": 5000 * random.integers(25, size=rows)}
    return pd.DataFrame(columns | {"action": random.choice(["view", "cart", "buy"], rows)})


def answers(run, rows, **options):
    """Return each row's items with their scores, from the run's bundle."""

    def ask():
        recpatch.export(run.folder, run.folder.with_name("bundle"))
        return recpatch.load(run.folder.with_name("bundle")).predict(rows, **options).to_pylist()

    return [dict(zip(row["y"], row["y_scores"])) for row in on_ranks(1, ask)[0]]


@pytest.mark.parametrize(("model", "where"), [("sasrec", BOUGHT), ("two_tower", None)])
def test_losses_and_metrics_are_those_of_the_served_scores(tmp_path, model, where):
    log = shop_log()
    config = config_of(tmp_path, log, model, repeat=True, trend=True, where=where)
    trained = train(config, "train.dense_optimizer.lr=0.05", name="trained")
    # One step on all rows that changes nothing, with so many draws that they cover the items.
    settings = "train.max_steps=1", "train.batch_size=1000", "tasks.y.negatives=1000000", *SGD
    still = "train.dense_optimizer.lr=1e-12", "train.sparse_optimizer.lr=1e-12"
    run = train(config, f"train.warm_start={trained.folder}", *settings, *still, ranks=2)

    targets = log[log.action != "view"] if where else log
    losses, places = [], []
    for item, scores in zip(targets.item, answers(run, targets[["user", "time"]], k=ITEMS)):
        losses.append(logsumexp([*scores.values()]) - scores.get(item, np.nan))
        places.append([*scores].index(item) + 1 if item in scores else np.inf)
    is_test = (targets.time >= config["data"]["split"]["test_from"]).to_numpy()
    losses, places = np.array(losses), np.array(places)
    lines = targets.groupby(["user", "time"]).item.transform("size").to_numpy()
    weights = lines ** (-0.5 if model == "sasrec" else 0)
    expected = np.average(losses[~is_test], weights=weights[~is_test])
    assert run.losses[0] == pytest.approx(expected, abs=2e-3)
    assert run.records("test")[0]["loss"] == pytest.approx(np.nanmean(losses[is_test]), rel=1e-5)
    assert run.result["test"]["rows"] == is_test.sum()
    assert run.result["test"]["y"]["mrr"] == pytest.approx(np.mean(1 / places[is_test]))


@pytest.mark.parametrize("model", ["hstu", "two_tower"])
def test_any_number_of_ranks_and_a_resumed_run_agree(tmp_path, model):
    config = config_of(tmp_path, shop_log(), model, 4, repeat=True, trend=True, negatives=8)
    config["features"]["user"] = {"type": "id"}
    config["train"] |= {"batch_size": 2, "checkpoint_every": 2, "max_steps": 8}  # One has no row.
    one = train(config, *SGD, name="one")
    killed(config, *SGD, at=5, ranks=2)
    three = train(config, *SGD, ranks=3)
    assert three.losses == pytest.approx(one.losses, rel=1e-4)
    assert three.result["test"]["y"] == pytest.approx(one.result["test"]["y"])
    weights = three.weights()
    for key, weight in one.weights().items():
        np.testing.assert_allclose(weights[key], weight, atol=1e-5, err_msg=key)


def test_verify_passes(tmp_path):
    assert verified(config_of(tmp_path, shop_log(), repeat=True, trend=True))


def test_lists_of_items_only_thin_the_ranking(tmp_path):
    config = config_of(tmp_path, shop_log(), repeat=True, trend=True)
    run = train(config, "train.dense_optimizer.lr=0.05")
    random = np.random.default_rng(1)
    rows = pd.DataFrame({"user": [*range(10), 99], "time": 5000 * random.integers(30, size=11)})
    full = answers(run, rows, k=ITEMS)
    rows["out"] = [random.permutation(ITEMS)[:15].tolist() for _ in full]
    rows["only"] = [random.permutation(ITEMS)[: 3 * n].tolist() or None for n in range(len(full))]
    options = {"k": 5, "exclude": "out", "candidates": "only"}
    on_three = on_ranks(3, lambda: recpatch.predict(run.folder, rows, **options))[0].to_pylist()
    found = zip(answers(run, rows, **options), on_three, answers(run, rows, k=5, exclude=[1, 2]))
    for scores, out, only, (served, predicted, shared) in zip(full, rows.out, rows.only, found):
        best = [item for item in scores if item not in out and item in (only or scores)][:5]
        assert [*served] == predicted["y"] == best
        assert predicted["y_scores"] == pytest.approx([scores[item] for item in best], abs=1e-5)
        assert [*shared] == [item for item in scores if item not in (1, 2)][:5]


def test_recent_events_and_given_histories_count_as_stored_ones(tmp_path):
    log = shop_log().sort_values("time", kind="stable")
    config = config_of(tmp_path, log, max_length=2, repeat=True, where=BOUGHT)
    run, own = train(config, "train.dense_optimizer.lr=0.05"), log[log.user == 3]

    def listed(name):
        return {f"{name}.{key}": own[key].tolist() for key in ("time", "action")} | {
            name: own.item.tolist()
        }

    rows = [{"user": 3}, {"user": 99} | listed("seen"), {"user": 4} | listed("past"), {"user": 99}]
    stored, recent, given, nobody = answers(run, rows, k=ITEMS, recent="seen")
    assert recent == pytest.approx(stored, abs=1e-5)
    assert given == pytest.approx(stored, abs=1e-5)
    assert nobody != pytest.approx(stored, abs=0.1)


def test_a_test_set_gets_the_counts_of_a_bundle_that_was_made_before_it(tmp_path):
    log = shop_log()
    config = config_of(tmp_path, log, repeat=True, trend=True)
    is_test = log.time >= config["data"]["split"]["test_from"]
    log[~is_test].to_csv(tmp_path / "before.csv", index=False)
    run = train(config)
    before = train(config, "data.train=before.csv", "data.split={}", name="before")
    (served,) = on_ranks(1, lambda: recpatch.evaluate(before.folder, log[is_test]))
    assert run.result["test"]["y"] == pytest.approx(served["y"])


def learned(config, *overrides, name=None):
    settings = "train.max_steps=60", "train.dense_optimizer.lr=0.02", "train.batch_size=64"
    return train(config, *settings, *overrides, name=name)


def test_repeat_reaches_beyond_the_history_and_through_a_warm_start(tmp_path):
    """Every third event is the user's own item, which a history of one event never holds."""
    random = np.random.default_rng(0)
    users, steps = np.divmod(np.arange(100 * 30), 30)
    items = np.where(steps % 3, random.integers(200, size=len(users)), 2 * users)
    log = pd.DataFrame({"user": users, "item": items, "time": 1000 * steps})
    config = config_of(tmp_path, log[steps < 20], max_length=1, repeat=True)
    older = learned(config, name="older")
    assert older.result["test"]["y"]["hr@1"] > 0.2

    log[steps % 3 > 0].query("time >= 20000").to_csv(tmp_path / "log.csv", index=False)
    run = train(config, f"train.warm_start={older.folder}", "data.split={}", "train.max_steps=1")
    best = [next(iter(scores)) for scores in answers(run, {"user": np.arange(100)}, k=1)]
    assert np.mean(best == 2 * np.arange(100)) > 0.9


def test_trend_follows_the_item_of_the_day(tmp_path):
    random, times = np.random.default_rng(0), np.arange(3000)
    of_the_day = np.minimum(times // 250, 9)
    items = np.where(random.random(3000) < 0.5, of_the_day, random.integers(ITEMS, size=3000))
    log = pd.DataFrame({"user": random.integers(500, size=3000), "item": items, "time": times})
    run = learned(config_of(tmp_path, log, "two_tower", 1, trend=True))
    rows = {"user": [-1] * 11, "time": [*range(240, 2400, 250), 9000, None]}
    assert [next(iter(scores)) for scores in answers(run, rows, k=1)] == [*range(10), 9]


def test_a_new_visitor_gets_what_new_visitors_took(tmp_path):
    """Everyone starts with item 7, and then keeps to one of two more popular items."""
    users, steps = np.divmod(np.arange(100 * 10), 10)
    log = pd.DataFrame({"user": users, "item": np.where(steps, users % 2, 7), "time": steps})
    config = config_of(tmp_path, log, "two_tower", repeat=True)
    config["features"]["user"] = {"type": "id"}
    rows = {"user": [500, 501, 3], "seen": [[], [7, 1, 1], []]}
    found = answers(learned(config), rows, k=1, recent="seen")
    assert [next(iter(scores)) for scores in found] == [7, 1, 1]


@pytest.mark.parametrize("model", ["sasrec", "two_tower"])
def test_rows_that_are_no_targets_are_only_history(tmp_path, model):
    """A user views an item that nobody buys, and then buys its partner."""
    random = np.random.default_rng(0)
    users, steps = np.divmod(np.arange(100 * 9), 9)
    viewed = random.integers(5, size=(100, 5))[users, steps // 2]
    log = pd.DataFrame({"user": users, "item": viewed + 10 * (steps % 2), "time": steps})
    log["action"] = np.where(steps % 2, random.choice(["Cart", "buy"], len(log)), "view")
    config = config_of(tmp_path, log, model, max_length=1, where=BOUGHT)
    run = learned(config, "data.split={by: last}")
    (of_file,) = on_ranks(2, lambda: recpatch.evaluate(run.folder, log[steps > 5]))[:1]
    for result in (run.result["eval"], run.result["test"], of_file):
        assert (result["rows"], result["y"]["hr@1"]) == (100, 1)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["tasks.y.trend=true", "data.history.time=null"], "needs data.history.time"),
        (["tasks.y.where={column: a, positive: []}"], "tasks.y.where.positive"),
        (["tasks.y.where={column: a}", "tasks.y.sampling=in_batch"], "uniform and frequency"),
    ],
)
def test_mistakes_are_named(tmp_path, settings, words):
    assert words in config_mistake(config_of(tmp_path, shop_log()), *settings)
