"""Train, export and serve day after day, with new users and items and on changing ranks."""

import pandas as pd
import pytest

from tests.support.commands import cli
from tests.support.processes import wait_until
from tests.support.recommenders import (
    ALL,
    ITEMS,
    KINDS,
    assert_same_rankings,
    make_items,
    make_log,
    predicted,
    recommender,
)
from tests.support.runs import train
from tests.support.servers import running_server


def train_day(config, kind, day, ranks, older=None, name="day"):
    overrides = [*KINDS[kind], f"data.train=day{day}.csv"]
    if older:
        overrides.append(f"train.warm_start={older.folder}")
    return train(config, *overrides, ranks=ranks, name=f"{name}{day}")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sampled", "zch"])
def test_the_server_follows_three_days_and_answers_as_predict_does(tmp_path, kind):
    logs = [
        make_log(120, range(5 * day, 10 + 5 * day), ITEMS[5 * day : 30 + 5 * day], 120 * day, day)
        for day in range(3)
    ]
    for day, log in enumerate(logs):
        log.to_csv(tmp_path / f"day{day}.csv", index=False)
    config, bundle = recommender(tmp_path, logs[0], ITEMS[:30]), tmp_path / "bundle"
    rows = [{"user": f"u{n}", "clicks": [ITEMS[n]]} for n in range(21)]
    run, alone = train_day(config, kind, 0, ranks=2), train_day(config, kind, 0, 1, name="alone")
    assert cli("export", run.folder, bundle) == 0

    with running_server(bundle) as server:
        for day, ranks in enumerate([2, 3, 1]):
            in_stock = ITEMS[day : 30 + 5 * day]
            if day:
                make_items(in_stock).to_csv(tmp_path / "items.csv", index=False)
                run = train_day(config, kind, day, ranks, run)
                alone = train_day(config, kind, day, 1, alone, name="alone")
                old_model = server.health()["checksum"]
                assert cli("export", run.folder, bundle) == 0
                wait_until(lambda old=old_model: server.health()["checksum"] != old)
            assert run.losses == pytest.approx(alone.losses, abs=1e-4)

            request = {"rows": rows, "k": ALL, "exclude": ["i29"], "recent": "clicks"}
            answer = server.predict(request)["rows"]
            served = [dict(zip(row["next"], row["next_scores"])) for row in answer]
            options = "--k", ALL, "--exclude", "i29,", "--recent", "clicks"
            assert_same_rankings(served, predicted(run, rows, *options, ranks=1 + day))
            so_far = pd.concat(logs[: day + 1])
            for row, ranking in zip(rows, served):
                seen = so_far.item[so_far.user == row["user"]]
                assert set(ranking) == set(in_stock) - {*seen, *row["clicks"], "i29"}
