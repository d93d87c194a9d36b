"""Events, windows and negatives that are made in small parts, and sorted on disk, are the same."""

import numpy as np
import pandas as pd
import pytest

from examples.frequency_feature import Frequency
from recpatch.config_io.loader import load_config
from recpatch.data import spill
from recpatch.data.dataset import prepare_dataset
from recpatch.data.prepare.resolve_config import open_source
from recpatch.features.encoder import EncoderWarmStart
from recpatch.features.events import CODES
from recpatch.messages import collecting
from tests.support.ranks import on_new_ranks

BOUGHT = "{column: bought, positive: [1]}"
SASREC = ["tasks={next: {type: retrieval, item: item}}", "model={type: sasrec}"]
MOMENTS = "profile/matrix/", "mean/", "std/"
CASES = {
    "bags": [
        "features.tags={type: id, separator: '|'}",
        "features.past.event_features=[tags]",
        "features.item.min_count=6",
    ],
    "negatives": [
        "features.tags={type: id, separator: '|'}",
        "data.negatives={item: item, features: [item, tags], count: 2}",
    ],
    "no times": [
        *SASREC,
        "data.history={user: user, ties: file_order, max_carried: 12}",
        "data.split={by: last}",
    ],
    "file order": [*SASREC, "data.history.ties=file_order", "data.eval=held.csv"],
    "filters": [
        *SASREC,
        "features.past.where={column: shown, positive: [1]}",
        f"tasks.next.where={BOUGHT}",
        "tasks.next.trend=true",
        "tasks.next.repeat=true",
        "data.split={by: last}",
    ],
}


def write_days(folder, seed=0):
    """The second day repeats some rows of the first. Some rows have no user, and many tie."""
    random, count = np.random.default_rng(seed), 330
    log = pd.DataFrame(
        {
            "user": [f"u{n}" if n else None for n in random.zipf(1.3, count) % 25],
            "item": [f"i{n}" for n in random.integers(30, size=count)],
            "time": 1_700_000_000 + np.arange(count) // 9 + random.integers(6, size=count),
            "tags": ["|".join("abc"[:n]) for n in random.integers(4, size=count)],
            "shown": random.choice(2, count, p=[0.2, 0.8]),
            "bought": random.integers(2, size=count),
        }
    )
    log[:180].to_csv(folder / "first.csv", index=False)
    log[160:300].to_csv(folder / "second.csv", index=False)
    log[300:].assign(time=log.time - 5).to_csv(folder / "held.csv", index=False)


def two_days(folder, settings, name):
    """Return all that a dataset and its warm-started successor hold, and their warnings."""
    history = {"user": "user", "time": "time", "max_carried": 12}
    config = {
        "output_dir": str(folder / name),
        "data": {"root": str(folder), "history": history, "split": {}, "train_on_held_out": True},
        "features": {
            "item": {"type": "id"},
            "past": {"type": "history", "of": "item", "max_length": 4},
        },
        "tasks": {"bought": {"type": "binary"}},
        "model": {"type": "din"},
        "train": {"epochs": 1},
    }
    start, found = None, {}
    for day in ("first", "second"):
        source = open_source(load_config(config, [*settings, f"data.train={day}.csv"]))
        with collecting():
            dataset = prepare_dataset(source, warm_start=start)
        start = EncoderWarmStart.of(dataset.encoder, dataset.context)
        learned = dataset.learned
        found[day] = {
            **{name: rows.to_arrays() for name, rows in dataset.sets.items()},
            "learned": learned.to_arrays(),
            "events": [learned.events.columns.to_arrays(), learned.events.users_and_times()],
            "context": dataset.context,
            "fitted": dataset.encoder.fitted,
            "warnings": dataset.report.warnings,
        }
    return found


def make_parts_small(patch):
    patch.setattr(spill, "BLOCK_ROWS", 11)
    patch.setattr(spill, "_MAX_SORTED_IN_MEMORY", 100)
    patch.setattr(spill, "_MAX_COUNTED_IN_MEMORY", 9)
    patch.setattr("recpatch.features.vocabulary._BLOCK_TEXTS", 4)
    patch.setattr("recpatch.features.trend._BLOCK_EVENTS", 3)
    patch.setattr("recpatch.data.cache._MIN_JOB_ROWS", 50)
    patch.setattr("recpatch.data.prepare.parse.MAX_STORED_ROWS", 64)


@pytest.mark.parametrize("case", CASES)
def test_small_parts_give_what_one_part_gives(tmp_path, monkeypatch, case):
    write_days(tmp_path)
    whole = two_days(tmp_path, CASES[case], "whole")
    make_parts_small(monkeypatch)
    in_parts = two_days(tmp_path, CASES[case], "parts")
    for of_day in (*whole.values(), *in_parts.values()):  # These are sums by slice.
        for arrays in (of_day["context"], of_day["fitted"]):
            for key in [key for key in arrays if key.startswith(("trained/", *MOMENTS))]:
                del arrays[key]
    np.testing.assert_equal(in_parts, whole)
    assert "are dropped, by data.history.max_carried" in str(whole["second"]["warnings"])


def test_carried_items_follow_a_feature_that_is_fitted_anew(tmp_path, monkeypatch):
    monkeypatch.setattr(Frequency, "inherit", lambda self, fitted, old, old_fitted: fitted)
    write_days(tmp_path)
    own = "features.item={type: 'examples.frequency_feature:Frequency'}"
    context = two_days(tmp_path, [own], "run")["second"]["context"]
    codes, ids = (context[f"timeline/{name}"].tolist() for name in (CODES, "item"))
    assert len(set(zip(codes, ids))) == len(set(codes))
    assert len(set(ids)) > 1


def sorts_on_disk(folder):
    keys = np.random.default_rng(0).integers(-9, 9, size=(2, 500))
    *_, order = spill.Spill(folder, lambda: None).sorted(*keys)
    return order.tolist() == sorted(range(500), key=lambda row: tuple(keys[:, row]))


def test_a_rank_sorts_on_disk_after_its_parent_has(tmp_path, monkeypatch):
    make_parts_small(monkeypatch)
    assert sorts_on_disk(tmp_path)
    assert on_new_ranks(2, lambda: sorts_on_disk(tmp_path)) == [True, True]


def test_a_sort_reports_progress_and_stops_with_the_error_of_that_call(tmp_path, monkeypatch):
    make_parts_small(monkeypatch)
    ticks = iter(range(5))
    with pytest.raises(KeyError):
        spill.Spill(tmp_path, lambda: dict.fromkeys(range(4))[next(ticks)]).sorted(np.arange(500))
    assert not list(tmp_path.iterdir())
