"""A small log whose later rows have new users and items, and the commands that evaluate on it."""

import json

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn import metrics

from tests.support.commands import cli

TRAINING_ROWS = 1200


def write_clicks(folder):
    """Write the files. Return a config, and the joined rows of the test set."""
    random = np.random.default_rng(0)
    count = 1800
    is_late = np.arange(count) >= TRAINING_ROWS
    user = random.integers(0, np.where(is_late, 60, 40))
    item = random.integers(0, np.where(is_late, 30, 24))
    signal = random.normal(size=count).round(3)
    log = pd.DataFrame(
        {
            "user_id": [f"u{n}" for n in user],
            "item_id": item,
            "time": np.arange(count),
            "signal": signal,
            "noise": np.where(
                random.random(count) < 0.1, np.nan, random.normal(size=count).round(3)
            ),
            "device": random.choice(["phone", "desk", None], count, p=[0.6, 0.3, 0.1]),
            "clicked": (random.random(count) < expit(2 * signal + item % 3 - 2)).astype(int),
            "seconds": (10 + 3 * signal + random.normal(size=count)).round(2),
        }
    )
    log["w"] = np.where(log.clicked, 1.0, random.choice([4.0, 6.0], count))
    items = pd.DataFrame({"item_id": range(30)})
    items["shelf"] = [f"s{n % 4}" for n in range(30)]
    items["tags"] = ["a|b" if n % 3 else "b|c" for n in range(30)]
    items.to_csv(folder / "items.csv", index=False)
    # Bad rows stand between the others, so that a row's number is not its line's.
    bad = log[5::100].assign(signal="high")
    pd.concat([log, bad]).sort_values("time").to_csv(folder / "log.csv", index=False)
    config = {
        "output_dir": str(folder / "run"),
        "data": {
            "root": str(folder),
            "train": "log.csv",
            "split": {
                "by": "time",
                "column": "time",
                "eval_from": TRAINING_ROWS,
                "test_from": 1300,
            },
            "join": [{"path": "items.csv", "key": "item_id"}],
            "on_bad_row": "skip",
        },
        "features": {
            "user_id": {"type": "id", "zch": 128},
            "item_id": {"type": "id", "hash": 11},
            "tags": {"type": "id", "separator": "|"},
            "signal": {"type": "number"},
            "noise": {"type": "bucket", "buckets": 3},
        },
        "tasks": {"clicked": {"type": "binary"}, "seconds": {"type": "regression"}},
        "model": {"type": "deepfm", "embedding_dim": 4, "hidden": [8]},
        "train": {
            "batch_size": 200,
            "max_steps": 18,
            "dense_optimizer": {"type": "adam", "lr": 0.05},
        },
    }
    return config, log.merge(items, how="left")


def written_json(command, *words, ranks=0, code=0):
    """Run a command whose first word is a run's folder, and return what its `--output` holds."""
    output = words[0].parent / "output.json"
    output.unlink(missing_ok=True)
    assert cli(command, *words, "--output", output, ranks=ranks) == code
    return json.loads(output.read_text())


def predictions(run, rows, *options):
    data, output = run.folder.parent / "rows.parquet", run.folder.parent / "scores.parquet"
    rows.to_parquet(data)
    assert cli("predict", "--allow-code", run.folder, data, "--output", output, *options) == 0
    return pd.read_parquet(output).set_index(rows.index)


def sklearn_metrics(rows, scores, weights=None):
    """Return the metrics of the tasks of `write_clicks`. `scores` may have more rows."""
    options = {"sample_weight": None if weights is None else rows[weights]}
    clicked, seconds = scores.clicked[rows.index].astype(float), scores.seconds[rows.index]
    rate = np.average(rows.clicked, weights=options["sample_weight"])
    loss = metrics.log_loss(rows.clicked, clicked, **options)
    return {
        "clicked": {
            "auc": metrics.roc_auc_score(rows.clicked, clicked, **options),
            "pr_auc": metrics.average_precision_score(rows.clicked, clicked, **options),
            "logloss": loss,
            "normalized_entropy": loss
            / metrics.log_loss(rows.clicked, [rate] * len(rows), **options),
            "calibration": np.average(clicked, weights=options["sample_weight"]) / rate,
        },
        "seconds": {
            "rmse": metrics.root_mean_squared_error(rows.seconds, seconds, **options),
            "mae": metrics.mean_absolute_error(rows.seconds, seconds, **options),
        },
    }


def brier_score(labels, scores):
    """scikit-learn's checks its input for a millisecond, in each resample."""
    return np.mean((labels - scores) ** 2)


def flat(values):
    """Flatten nested dicts, which `pytest.approx` does not take."""
    return pd.json_normalize(values, sep="/").iloc[0].to_dict()
