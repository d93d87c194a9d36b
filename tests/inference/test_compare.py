import shutil

import pytest

import recpatch
from tests.support import seams
from tests.support.commands import cli
from tests.support.evaluation import (
    TRAINING_ROWS,
    flat,
    predictions,
    sklearn_metrics,
    write_clicks,
    written_json,
)
from tests.support.processes import forked_command
from tests.support.ranks import on_ranks
from tests.support.runs import ROOT, mistake, train


@pytest.fixture(scope="module")
def clicks(tmp_path_factory):
    return write_clicks(tmp_path_factory.mktemp("clicks"))


@pytest.fixture(scope="module")
def good(clicks):
    return train(clicks[0], name="good")


@pytest.fixture(scope="module")
def poor(clicks):
    """It has hardly been trained, lacks a feature, and has batches of another size."""
    return train(
        clicks[0], "features.tags=null", "train.batch_size=301", "train.max_steps=1", name="poor"
    )


def test_differences_and_intervals_are_the_same_on_any_ranks_and_from_a_file(
    good, poor, clicks, tmp_path
):
    log = clicks[1]
    test = log[1300:]
    test.to_csv(data := tmp_path / "test.csv")
    first, *others = on_ranks(3, seams.whole_comparison, poor, good, None, ["device"])
    assert others == [first, first]
    (of_file,) = on_ranks(0, seams.whole_comparison, poor, good, data, ["device"])
    assert flat(of_file["metrics"]) == pytest.approx(flat(first["metrics"]), abs=1e-6)
    assert first["resampled"] == {"user": "user_id", "units": test.user_id.nunique()}
    assert {"clicked/auc", "seconds/rmse"} <= set(first["better"])
    assert first["worse"] == []
    assert list(first["config"]) == ["features.tags", "train.batch_size", "train.max_steps"]
    assert first["config"]["train.batch_size"] == {"a": 301, "b": 200}

    scores = predictions(poor, test), predictions(good, test)
    is_new = ~test.user_id.isin(log.user_id[:TRAINING_ROWS])
    for result in (first, of_file):
        for part, rows in (
            (result, test),
            (result["segments"]["device"]["desk"], test[test.device == "desk"]),
            (result["segments"]["user_id (known or new)"]["new"], test[is_new]),
        ):
            assert part["rows"] == len(rows)
            a, b = (flat(sklearn_metrics(rows, of_run)) for of_run in scores)
            found = flat(part["metrics"])
            for name in a:
                values = [found[f"{name}/{key}"] for key in ("a", "b", "difference")]
                assert values == pytest.approx([a[name], b[name], b[name] - a[name]], abs=1e-5)
                assert found[f"{name}/low"] < values[2] < found[f"{name}/high"]


def test_the_command_writes_its_json_and_gates_a_release(good, poor, capfd):
    found = written_json("compare", poor.folder, good.folder, "--fail-if-worse")
    assert list(found) == ["clicked", "seconds"]
    assert list(found["clicked"]["auc"]) == ["a", "b", "difference", "low", "high"]
    printed = capfd.readouterr().out
    assert "B is surely better in clicked/auc" in printed
    assert "train.batch_size" in printed

    words = good.folder, poor.folder, "--by=shelf"
    assert cli("compare", *words) == 0
    reverse = written_json("compare", *words, "--fail-if-worse", ranks=2, code=1)["clicked"]["auc"]
    assert reverse["high"] == pytest.approx(-found["clicked"]["auc"]["low"], abs=1e-6)
    assert sum(segment["rows"] for segment in reverse["segments"]["shelf"].values()) == 500

    capfd.readouterr()
    same = written_json("compare", good.folder, good.folder, "--fail-if-worse")
    assert [same["clicked"]["auc"][key] for key in ("difference", "low", "high")] == [0, 0, 0]
    assert "Neither run is surely better" in capfd.readouterr().out


def test_the_gate_can_be_kept_to_some_metrics(good, poor, refusal):
    words = "compare", good.folder, poor.folder, "--fail-if-worse"
    assert cli(*words, "--metric=auc") == cli(*words, "--metric=clicked/logloss") == 1
    assert "cannot judge clicked/calibration:" in refusal(*words, "--metric=calibration")
    assert "did you mean 'clicked/auc'" in refusal(*words, "--metric=clicked.auc")
    assert "goes with --fail-if-worse" in refusal(*words[:-1], "--metric=auc")


def test_the_gate_judges_by_the_stopping_metric_or_else_the_first(clicks, good, poor, capfd):
    """Having learned the clicks alone, B is no worse in those and far worse in the seconds."""
    lopsided = train(clicks[0], "tasks.seconds.weight=1e-9", name="lopsided")
    capfd.readouterr()
    assert cli("compare", good.folder, lopsided.folder, "--fail-if-worse") == 0
    printed = capfd.readouterr().out
    assert "surely worse in seconds/rmse" in printed
    assert "B passes the gate, by clicked/auc." in printed
    stopping = "train.early_stopping.metric=seconds.mae"
    stopped = train(clicks[0], "tasks.seconds.weight=1e-9", stopping, name="stopped")
    assert cli("compare", good.folder, stopped.folder, "--fail-if-worse") == 1
    assert "B fails the gate, by seconds/mae." in capfd.readouterr().out


def test_rows_that_a_run_or_its_parent_was_trained_on_are_refused(clicks, good, tmp_path, refusal):
    config, log = clicks
    rows = log.drop(columns=["shelf", "tags"]).sort_values("time")
    (days := tmp_path / "days").mkdir()
    rows[1300:1500].to_csv(tmp_path / "tuesday.csv")
    rows[1500:].to_csv(days / "fresh.csv")
    settings = [f"data.train={tmp_path / 'tuesday.csv'}", f"train.warm_start={good.folder}"]
    settings += ["data.split={by: time, column: time, test_from: 1480}", "features.noise=null"]
    child = train(config, *settings, "train.max_steps=1", name="child")
    assert cli("compare", good.folder, child.folder, days) == 0

    rows[1400:1480].to_parquet(days / "own.parquet")
    message = mistake(recpatch.compare, good.folder, child.folder, days / "own.parquet", ranks=2)
    assert message.startswith("B (")
    assert f"was trained on about 80 rows of {days / 'own.parquet'}" in message
    (days / "own.parquet").unlink()

    rows[:1200].sample(50, random_state=0).to_csv(days / "old.csv")
    words = "compare", child.folder, child.folder, days
    assert f"began from, was trained on about 50 rows of {days / 'old.csv'}" in refusal(*words)
    assert cli(*words, "--allow-trained-rows") == 0


def test_a_gate_without_an_interval_does_not_pass(clicks, good, poor, tmp_path):
    _, log = clicks
    log = log[1300:]
    log[log.user_id.isin(log.user_id.unique()[:5])].to_csv(data := tmp_path / "five_users.csv")
    words = "compare", good.folder, poor.folder, data
    assert cli(*words) == 0
    finished = forked_command("recpatch", *words, "--fail-if-worse", "--nproc=2")
    assert finished.returncode == 2
    assert finished.stderr.count("cannot judge clicked/auc") == 1
    assert finished.stdout.endswith("No metric can tell which run is better.\n")


def test_the_launcher_passes_the_verdict_on(good, poor):
    words = "compare", good.folder, poor.folder, "--fail-if-worse", "--nproc=2"
    finished = forked_command("recpatch", *words)
    assert (finished.returncode, finished.stderr) == (1, "")
    assert finished.stdout.count("B is surely worse") == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["data.split.test_from=1400"], "test sets are not the same rows: A has 500 and B 400"),
        (
            ["tasks.clicked={type: binary, column: seconds, at_least: 10}"],
            "the label of 'clicked' differs",
        ),
        (["data.train=renamed.csv"], "column 'user_id' differs in 500 of 500 rows"),
        (["tasks={other: {type: binary, column: clicked}}"], "share no task"),
        (["data.sample_weight=w"], "the weight differs"),
    ],
)
def test_runs_whose_rows_or_labels_differ_are_refused(good, clicks, settings, message, tmp_path):
    config, log = clicks
    renamed = log.drop(columns=["shelf", "tags"]).assign(user_id=log.user_id + "x")
    renamed.to_csv(good.folder.parent / "renamed.csv")
    other = train({**config, "output_dir": str(tmp_path)}, *settings, "train.max_steps=1")
    assert message in mistake(recpatch.compare, good.folder, other.folder, ranks=2)


def test_runs_of_other_days_are_compared_on_new_data(good, clicks, tmp_path):
    config, log = clicks
    later = train(config, "data.split={by: time, column: time, test_from: 1230}", name="later")
    test = log[1300:]
    test.to_csv(data := tmp_path / "test.csv")
    (result,) = on_ranks(0, seams.whole_comparison, good, later, data)
    in_a, in_b = (test.user_id.isin(log.user_id[:rows]) for rows in (TRAINING_ROWS, 1230))
    segments = result["segments"]["user_id (known or new)"]
    expected = {"known": sum(in_a), "known to B only": sum(in_b & ~in_a), "new": sum(~in_b)}
    assert {name: segment["rows"] for name, segment in segments.items()} == expected


def test_sampled_negatives_stay_with_their_click_and_are_the_same_for_both_runs(clicks, tmp_path):
    config, log = clicks
    settings = ["features.item_id={type: id}", "data.negatives={item: item_id, count: 2}"]
    settings += ["tasks.seconds=null", "train.max_steps=2"]
    a = train(config, *settings, name="negatives")
    test = log[1300:]
    test.to_csv(data := tmp_path / "test.csv")
    words = a.folder, data, "--by=device", "--importance"
    one, two = (written_json("eval", *words, ranks=ranks) for ranks in (0, 2))
    assert one["segments"]["data"]["device"]["desk"]["rows"] == 3 * sum(test.device == "desk")
    assert one.pop("notes") == two.pop("notes")
    assert flat(one) == pytest.approx(flat(two), abs=1e-6)

    result = written_json("compare", a.folder, a.folder, "--by=device", ranks=2)["clicked"]["auc"]
    assert result["segments"]["device"]["desk"]["rows"] == 3 * sum(test.device == "desk")
    b = train(config, *settings, "data.split.eval_from=1290", name="more-items")
    assert "the sampled item differs" in mistake(recpatch.compare, a.folder, b.folder)
    (result,) = on_ranks(0, seams.whole_comparison, a, b, data)
    assert result["rows"] == 3 * len(test)
    # All of A's items are B's too, so A's negatives are those that it draws alone.
    assert result["metrics"]["clicked"]["auc"]["a"] == pytest.approx(one["data"]["clicked"]["auc"])


def test_a_run_of_the_last_release_with_too_few_users_gets_no_interval(tmp_path, capfd):
    sample = shutil.copytree(ROOT / "tests/formats/1", tmp_path / "sample")
    found = written_json("compare", sample / "run", sample / "run", f"--set=data.root={sample}")
    assert {entry["low"] for entry in found["clicked"].values()} == {None}
    assert found["clicked"]["logloss"]["difference"] == 0
    assert "an interval needs 10 users or rows" in capfd.readouterr().out


def test_an_own_metric_named_pr_auc_takes_nothing_from_the_shipped_one(clicks, tmp_path):
    own = "tasks.clicked.metrics={pr_auc: {function: 'tests.support.evaluation:brier_score'}}"
    a = train(clicks[0], own, "train.max_steps=1", name="own-poor")
    b = train(clicks[0], own, name="own-good")
    (result,) = on_ranks(0, seams.whole_comparison, a, b)
    assert result["metrics"]["clicked"]["pr_auc"]["high"] < 0
    assert "clicked/pr_auc" not in result["better"] + result["worse"]
    result = written_json("eval", b.folder, "--importance", "--allow-code")
    assert "pr_auc" in result["test"]["clicked"]
    assert "pr_auc" not in result["baselines"]["test"]["clicked"]
    assert "pr_auc" not in result["importance"]["test"]["signal"]["clicked"]
    settings = [own, "train.early_stopping.metric=clicked.pr_auc", f"output_dir={tmp_path}"]
    assert "unknown metric" in mistake(recpatch.train, clicks[0], settings)


def test_a_users_column_of_an_unusual_name_is_guessed_and_asked_for(clicks, tmp_path, capfd):
    config, log = clicks
    rows = log.drop(columns=["shelf", "tags"]).rename(columns={"user_id": "shopper"})
    rows.to_csv(tmp_path / "log.csv")
    settings = [f"data.train={tmp_path / 'log.csv'}", "train.max_steps=1"]
    settings += ["features.user_id=null", "features.shopper={type: id}"]
    run = train(config, *settings, name="shoppers")
    capfd.readouterr()
    assert cli("compare", run.folder, run.folder, ranks=2) == 0
    printed = capfd.readouterr().out
    assert "--set evaluation.user=COLUMN" in printed
    assert "users (shopper)" in printed
    assert cli("compare", run.folder, run.folder, "--set=evaluation.user=shopper") == 0
    printed = capfd.readouterr().out
    assert f"resample the {log.user_id[1300:].nunique()} users (shopper)" in printed
    assert "Note" not in printed


def test_a_refusal_advises_what_works(good, clicks, tmp_path, refusal):
    config, log = clicks
    settings = ["data.sample_weight=w", "features.signal=null"]
    other = train(config, *settings, "train.max_steps=1", name="sampled")
    log[1300:].drop(columns="w").to_csv(traffic := tmp_path / "traffic.csv")
    words = "compare", good.folder, other.folder, traffic
    assert cli(*words) == 0
    log[1300:].to_csv(traffic)
    assert "--set evaluation.weighted=false" in refusal(*words)
    words += ("--set=evaluation.weighted=false",)
    assert cli(*words) == 0

    rows = log[1300:].astype({"signal": object})
    rows.loc[[1310, 1320], "signal"] = "high"
    rows.to_csv(traffic)
    assert "A skipped 2 bad rows and B 0" in refusal(*words)
    assert "column 'signal'" in refusal(*words, "--set=data.on_bad_row=error")


def test_a_run_that_scores_nan_does_not_pass_the_gate(clicks, tmp_path, refusal):
    config, log = clicks
    settings = ["model={type: dcnv2, embedding_dim: 4}", "train.max_steps=2"]
    finite = train(config, *settings, "features.signal=null", name="finite")
    overflowing = train(config, *settings, name="overflowing")
    rows = log[1300:].copy()
    rows.loc[1310, "signal"] = 1e38
    rows.to_csv(data := tmp_path / "rows.csv")
    assert predictions(overflowing, rows).clicked.isna().sum() == 1

    gate = data, "--fail-if-worse", "--metric=auc"
    assert "for B, the loss is nan" in refusal("compare", finite.folder, overflowing.folder, *gate)
    result, _ = on_ranks(2, seams.whole_comparison, overflowing, finite, data)
    assert "for A, the loss is nan" in result["notes"][0]
    assert "the loss is nan" in written_json("eval", overflowing.folder, data)["notes"][0]
