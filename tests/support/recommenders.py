"""Small retrieval runs on a log with text ids, for the tests of a model in use."""

import numpy as np
import pandas as pd
import pytest

import recpatch
from tests.support.commands import cli
from tests.support.ranks import on_ranks

ITEMS = [f"i{n}" for n in range(40)]
# More than any of these catalogues has, so that a prediction ranks it whole.
ALL = 60
# Overrides for each way in which a model comes by its items' vectors.
KINDS = {
    "in_batch": [],
    "sampled": [
        "tasks.next.negatives=8",
        "model={type: hstu, embedding_dim: 8}",
        "features.user=null",
        "features.stars={type: number}",
    ],
    "zch": ["tasks.next.negatives=8", "features.item.zch=64"],
    "full": [
        "features={item: {type: id}, past: {type: history, of: item, max_length: 4}}",
        "model={type: sasrec, embedding_dim: 8}",
    ],
}


def make_log(rows, users, items, first_time=0, seed=0):
    random = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "user": [f"u{n}" for n in random.choice(users, rows)],
            "item": random.choice(items, rows),
            "time": first_time + np.arange(rows),
            "stars": random.integers(1, 6, rows),
        }
    )


def make_items(items):
    numbers = np.array([int(item[1:]) for item in items])
    return pd.DataFrame({"item": items, "tag": [f"t{n % 5}" for n in numbers], "price": numbers})


def recommender(folder, log, items=ITEMS):
    """Write the files, and return a config for them."""
    log.to_csv(folder / "log.csv", index=False)
    make_items(items).to_csv(folder / "items.csv", index=False)
    return {
        "output_dir": str(folder / "run"),
        "data": {
            "root": str(folder),
            "train": "log.csv",
            "join": [{"path": "items.csv", "key": "item"}],
            "history": {"user": "user", "time": "time"},
            "split": {},
        },
        "features": {
            "user": {"type": "id"},
            "item": {"type": "id"},
            "tag": {"type": "id"},
            "price": {"type": "number"},
            "past": {"type": "history", "of": "item", "max_length": 4},
        },
        "tasks": {"next": {"type": "retrieval", "item": "item", "mask_seen": True}},
        "model": {"type": "two_tower", "embedding_dim": 8, "hidden": [16]},
        "train": {"batch_size": 32, "max_steps": 4, "log_every": 1},
    }


def export(run, *options):
    folder = run.folder.with_name(f"{run.folder.name}-bundle")
    assert cli("export", run.folder, folder, *options) == 0
    return folder


def with_bundle(folder, use):
    """Call `use(bundle)` in a fork, since a process that has run torch cannot fork ranks."""
    return on_ranks(0, lambda: use(recpatch.load(folder)))[0]


def rankings(table):
    """Return a dict for each row, from its items in order to their scores."""
    return [dict(zip(row["next"], row["next_scores"])) for row in table.to_pylist()]


def predicted(run, rows, *options, ranks=0):
    data, output = run.folder.parent / "new.parquet", run.folder.parent / "found.parquet"
    pd.DataFrame(rows).to_parquet(data)
    assert cli("predict", run.folder, data, "--output", output, *options, ranks=ranks) == 0
    found = pd.read_parquet(output)
    return [dict(zip(row.next.tolist(), row.next_scores)) for row in found.itertuples()]


def assert_same_rankings(found, expected):
    assert found == [pytest.approx(ranking, abs=1e-5, rel=1e-5) for ranking in expected]
    assert all(list(ranking.values()) == sorted(ranking.values())[::-1] for ranking in found)
