"""Histories, losses and ranking metrics, against loops over the log itself."""

import csv
import math
import re
from collections import Counter, defaultdict

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import ndcg_score

from tests.support import seams
from tests.support.commands import cli
from tests.support.overrides import MODELS
from tests.support.runs import ROOT, config_mistake, train
from tests.support.sequences import states, under


@pytest.fixture
def timelines(shop, tmp_path):
    """Out of order, with ties, a user too short to hold out, and an item unseen in training."""
    random = np.random.default_rng(0)
    log = [
        (f"u{user}", int(random.integers(25)), int(random.integers(6)))
        for user in random.integers(30, size=400)
    ]
    log += [("short", 1, 0), ("short", 2, 1), ("u0", 99, 50)]
    with open(tmp_path / "log.csv", "w") as file:
        csv.writer(file).writerows([("user", "item", "timestamp"), *log])
    shop["data"] = {"train": str(tmp_path / "log.csv")}
    by_user = defaultdict(list)
    for user, item, _ in sorted(log, key=lambda row: row[2]):
        by_user[user].append(item)
    return by_user


def training_part(items):
    return items[:-2] if len(items) >= 3 else items


@pytest.mark.parametrize(("mask_seen", "negatives"), [(False, "null"), (True, "null"), (True, 5)])
def test_sasrec_metrics(shop, timelines, mask_seen, negatives, monkeypatch):
    if negatives == 5:  # As with a user who has seen very many items.
        monkeypatch.setattr(seams.SEEN_PAIRS_AT_ONCE, 7)
    settings = [*MODELS["sasrec"], f"tasks.next.mask_seen={mask_seen}"]
    settings += [f"tasks.next.negatives={negatives}", "data.history.ties=file_order"]
    run = train(shop, *settings, ranks=3)
    items = sorted({item for of_user in timelines.values() for item in training_part(of_user)})
    weights = run.weights()
    (table,) = [weights[key] for key in weights if key.endswith(("items.weight", "t_item.weight"))]
    places, gains = [], []
    for *earlier, last in (items for items in timelines.values() if len(items) >= 3):
        history = [items.index(item) for item in earlier[-5:] if item in items]
        scores = table @ states(under("objective.model.", weights), table[history])[-1]
        if last not in items or (mask_seen and last in earlier):
            places.append(math.inf)
            continue
        scores[[items.index(item) for item in earlier if mask_seen and item in items]] = -1e9
        places.append(scores.argsort(descending=True).tolist().index(items.index(last)) + 1)
        gains.append(ndcg_score([np.equal(items, last)], [scores.numpy()], k=10))
    found, places = run.result["test"]["next"], np.array(places)
    # With targets on both sides of the cut-off, a wrong cut-off changes the metrics.
    assert places.min() <= 10 < places[np.isfinite(places)].max()
    expected = {
        "hr@1": np.mean(places <= 1),
        "hr@10": np.mean(places <= 10),
        "ndcg@10": sum(gains) / 30,
        "mrr": np.mean(1 / places),
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected)


def test_two_tower_loss_and_metrics(shop, timelines):
    settings = [
        *MODELS["two_tower"][:3],
        "features={user: {type: id}, item: {type: id}}",
        "model={type: two_tower, embedding_dim: 4}",
    ]
    settings += [
        "data.history.ties=file_order",
        "tasks.next.mask_seen=false",
        "train.batch_size=999",
        "train.max_steps=1",
        "train.dense_optimizer.lr=0",
        "train.sparse_optimizer.lr=0",
    ]
    run = train(shop, *settings, ranks=3)

    def tower(feature):
        output = run.folder.with_name(f"{feature}.parquet")
        assert cli("vectors", run.folder, feature, "--output", output) == 0
        return pd.read_parquet(output).set_index(feature).vector

    by_user, by_item = tower("user"), tower("item")
    users, ids = zip(
        *((u, item) for u, items in timelines.items() for item in training_part(items))
    )
    queries, vectors = np.stack(by_user[list(users)]), np.stack(by_item[list(ids)])
    counts, losses = Counter(ids), []
    for row, scores in enumerate((queries @ vectors.T).tolist()):
        corrected = [score - math.log(counts[item] / len(ids)) for score, item in zip(scores, ids)]
        rivals = [
            math.exp(c)
            for other, c in enumerate(corrected)
            if other == row or ids[other] != ids[row]
        ]
        losses.append(math.log(sum(rivals)) - corrected[row])
    assert run.losses == pytest.approx([np.mean(losses)], abs=1e-5)

    scores = {user: by_item[list(counts)].map(query.dot) for user, query in by_user.items()}
    places = [
        (scores[user] >= scores[user][items[-1]]).sum() if items[-1] in counts else math.inf
        for user, items in timelines.items()
        if len(items) >= 3
    ]
    assert run.result["test"]["next"]["mrr"] == pytest.approx(np.mean(1 / np.array(places)))


@pytest.mark.parametrize(
    ("model", "override", "message"),
    [
        ("sasrec", "data.split={by: random, eval: 0.1}", "would train on held-out rows"),
        ("sasrec", "features.user={type: id}", "sasrec takes two features"),
        ("sasrec", "model.heads=3", r"embedding_dim \(8\) must be a multiple of heads \(3\)"),
        ("two_tower", "features.item.hash=9", "needs a vocabulary"),
        ("two_tower", "model.item_features=[tag]", "did you mean 'tags'"),
        ("two_tower", "model={type: deepfm}", "needs sasrec, hstu, two_tower"),
        ("din", "data.history=null", "needs data.history"),
        ("din", "features.history=null", "din needs a feature"),
        ("mmoe", "model.top_k=6", "more than the 5 experts"),
    ],
)
def test_a_config_that_cannot_work_says_why(shop, model, override, message):
    assert re.search(message, config_mistake(shop, *MODELS[model], override))


def test_two_towers_beat_popularity_on_movielens_in_one_epoch(real_data, tmp_path):
    """The tutorial holds `sasrec` against the rules on this data."""
    config = {"extends": str(ROOT / "configs/movielens_two_tower.yaml")}
    config["output_dir"] = str(tmp_path / "run")
    run = train(config, f"data.root={real_data}/ml-latest-small", "train.epochs=1")
    assert run.result["test"]["rows"] == 610
    assert run.result["test"]["next_movie"]["hr@10"] > 0.0197
