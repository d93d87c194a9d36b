"""Histories, losses and ranking metrics, against loops over the log itself."""

import csv
import math
from collections import Counter, defaultdict
from itertools import pairwise

import numpy as np
import pytest
from sklearn.metrics import ndcg_score

from recpatch import UserError
from recpatch.config.loader import load_config
from recpatch.data.collate import rank_batch
from recpatch.data.prepare.dataset import prepare_dataset
from recpatch.data.prepare.resolve_config import open_source
from recpatch.distributed.rank_group import RankGroup
from recpatch.tasks.objective import Objective
from tests.support.overrides import MODELS
from tests.support.runs import ROOT, train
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


def test_windows_make_every_training_item_but_a_users_first_a_target_once(shop, timelines):
    config = load_config(shop, MODELS["sasrec"])
    dataset = prepare_dataset(open_source(config))
    rows, items = dataset.training_rows(), dataset.encoder.fitted["vocabulary/item"]
    batch = rank_batch(config, rows, np.arange(len(rows)), 0, 1)
    ids, lengths = batch.feature("history")
    windows = [
        [*items[h.numpy()], items[own]]
        for h, own in zip(ids.split(lengths.tolist()), batch.feature("item")[0])
    ]
    found = Counter(pair for window in windows for pair in pairwise(window))
    trained = map(training_part, timelines.values())
    assert found == Counter(pair for items in trained for pair in pairwise(items))
    assert (len(dataset.sets["eval"]), len(dataset.sets["test"])) == (30, 30)


def unsplit(config, weights):
    objective = Objective(prepare_dataset(open_source(config)).encoder, RankGroup(alone=True))
    objective.load_state_dict(
        {k.removeprefix("objective."): v for k, v in weights.items() if "objective." in k}
    )
    return objective.eval()


@pytest.mark.parametrize(("mask_seen", "negatives"), [(False, "null"), (True, "null"), (True, 5)])
def test_sasrec_metrics(shop, timelines, mask_seen, negatives, monkeypatch):
    if negatives == 5:  # As with a user who has seen very many items.
        monkeypatch.setattr("recpatch.tasks.retrieval._PAIRS_AT_ONCE", 7)
    settings = [*MODELS["sasrec"], f"tasks.next.mask_seen={mask_seen}"]
    settings += [f"tasks.next.negatives={negatives}"]
    run = train(shop, *settings, ranks=3)
    config = load_config(shop, settings)
    items = prepare_dataset(open_source(config)).encoder.fitted["vocabulary/item"].tolist()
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
        "tasks.next.mask_seen=false",
        "train.batch_size=999",
        "train.max_steps=1",
        "train.dense_optimizer.lr=0",
        "train.sparse_optimizer.lr=0",
    ]
    run = train(shop, *settings, ranks=3)
    config, weights = load_config(shop, settings), run.weights()
    objective, dataset = unsplit(config, weights), prepare_dataset(open_source(config))
    tables = {
        name: weights[f"tables.plain.embedding_bags.t_{name}.weight"] for name in ("user", "item")
    }

    def towers(rows):
        batch = rank_batch(config, rows, np.arange(len(rows)), 0, 1)
        ids = {name: batch.padded(name, 1)[:, 0] for name in tables}
        looked_up = {name: table[ids[name].clamp(min=0)] for name, table in tables.items()}
        outputs = objective.score(looked_up, batch)
        return outputs["queries"].detach(), outputs["items"].detach(), ids["item"].tolist()

    queries, vectors, ids = towers(dataset.sets["train"])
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

    catalogue = vectors[[ids.index(item) for item in range(len(counts))]]
    queries, _, targets = towers(dataset.sets["test"])
    places = [
        int((s >= s[t]).sum()) if t >= 0 else math.inf
        for s, t in zip(queries @ catalogue.T, targets)
    ]
    assert run.result["test"]["next"]["mrr"] == pytest.approx(np.mean(1 / np.array(places)))


@pytest.mark.parametrize(
    ("model", "override", "message"),
    [
        ("sasrec", "data.split={eval: 0.1}", "would train on held-out rows"),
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
    with pytest.raises(UserError, match=message):
        load_config(shop, [*MODELS[model], override])


# The full softmax over 9,700 movies would take five times as long.
SHORT_SASREC = [
    *("tasks.next_movie.negatives=256", "model.temperature=0.1", "model.dropout=0.1"),
    *("train.dense_optimizer.lr=0.005", "train.sparse_optimizer.lr=0.2"),
    *("train.epochs=4", "train.batch_size=16"),
]


@pytest.mark.parametrize(
    ("model", "short", "least"),
    [
        ("sasrec", SHORT_SASREC, 2 * 0.0197),
        ("two_tower", ["train.epochs=1"], 0.0197),
    ],
    ids=["sasrec", "two_tower"],
)
def test_movielens_beats_popularity_even_in_a_short_run(real_data, tmp_path, model, short, least):
    config = {
        "extends": str(ROOT / f"configs/movielens_{model}.yaml"),
        "output_dir": str(tmp_path / "run"),
    }
    test = train(config, f"data.root={real_data}/ml-latest-small", *short, ranks=2).result["test"]
    assert test["rows"] == 610
    assert test["next_movie"]["hr@10"] > least
