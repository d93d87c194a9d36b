import json
import shutil

import numpy as np
import pytest
import torch
import torch.distributed as dist
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import recpatch
from examples.own_model import GatedSum
from tests.support import seams
from tests.support.ranks import on_ranks
from tests.support.runs import ROOT, Run, mistake, train


def test_the_run_folder(shop):
    run = train(shop, "train.max_steps=null", "train.epochs=2", "train.log_every=5", ranks=2)
    assert yaml.safe_load((run.folder / "config.yaml").read_text())["train"]["epochs"] == 2
    assert on_ranks(2, recpatch.train, run.folder / "config.yaml") == [run.result] * 2
    assert [record["step"] for record in run.records("train")] == [5, 10, 14]
    assert [record["step"] for record in run.records("eval")] == [7, 14]
    result = run.result
    assert (result["world_size"], result["steps"], result["eval"]["rows"]) == (2, 14, 400)
    assert result["test"]["clicked"] == run.records("test")[0]["clicked"]
    assert [rank["rows"] for rank in result["ranks"]] == [2 * (6 * 267 + 1), 2 * (6 * 266 + 1)]
    assert all(
        rank["host"] and rank["rows_per_s"] and rank["peak_memory_mb"] for rank in result["ranks"]
    )
    board = EventAccumulator(str(run.folder / "tensorboard")).Reload()
    assert [event.value for event in board.Scalars("train/loss")] == pytest.approx(run.losses)


def test_a_logged_loss_is_the_mean_over_the_rows_since_the_last(shop):
    each, sizes = train(shop).losses, [533] * 6 + [2, 533]
    mean = sum(loss * size for loss, size in zip(each, sizes)) / sum(sizes)
    assert train(shop, "train.log_every=8", name="once").losses == pytest.approx([mean])


def test_without_a_process_group_on_log_gets_every_record(shop):
    def run():
        records = []
        result = recpatch.train(shop, ["train.eval_every=3"], on_log=records.append)
        assert not dist.is_initialized()
        return records, result

    ((records, result),) = on_ranks(0, run)
    written = Run(shop["output_dir"])
    assert records == list(map(json.loads, (written.folder / "metrics.jsonl").open()))
    assert [record["step"] for record in written.records("eval")] == [3, 6, 8]
    assert result == written.result


def test_only_the_first_rank_needs_the_config(shop):
    results = on_ranks(2, lambda: recpatch.train("missing.yaml" if dist.get_rank() else shop))
    assert results[0] == results[1]


def test_an_error_in_on_log_ends_every_rank(shop):
    def run():
        with pytest.raises(Exception, match="division by zero"):
            recpatch.train(shop, on_log=lambda record: 1 / 0)

    on_ranks(2, run)


@pytest.mark.parametrize("zch", [[], ["features.user.zch=60"]], ids=["plain", "zch"])
def test_early_stopping_tests_the_best_model(shop, zch):
    overfit = [*zch, "train.eval_every=2", "train.batch_size=16", "train.sparse_optimizer.lr=0.5"]
    stopping = "train.early_stopping={metric: clicked.auc, patience: 2}"
    run = train(shop, *overfit, "train.max_steps=500", stopping, ranks=2)
    best = max(run.records("eval"), key=lambda record: record["clicked"]["auc"])
    assert run.result["steps"] == best["step"] + 4 < 500
    assert (run.result["best_step"], run.result["eval"]["clicked"]) == (
        best["step"],
        best["clicked"],
    )
    short = train(shop, *overfit, f"train.max_steps={best['step']}", ranks=2, name="short")
    assert run.result["test"] == short.result["test"]


def test_bf16_differs_from_fp32_by_rounding_only(shop):
    exact, rounded = (
        train(shop).losses,
        train(shop, "train.precision=bf16", ranks=2, name="bf16").losses,
    )
    assert rounded != pytest.approx(exact, abs=1e-6)
    assert rounded == pytest.approx(exact, abs=0.02)


def test_names_that_a_module_cannot_have(shop):
    features = (
        "features={items: {type: id, column: item}, a.b@c: {type: id, column: user, zch: 99}}"
    )
    assert set(train(shop, features, ranks=2).result["sharding"]) == {"items", "a.b@c"}


@pytest.mark.parametrize("config", ["demo", "demo_own_model"])
def test_the_shipped_configs_learn(config, shop_data, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    shipped = {"extends": f"configs/{config}.yaml", "output_dir": str(tmp_path / "run")}
    run = train(shipped, f"data.root={shop_data}", "train.batch_size=128", ranks=2)
    assert run.result["test"]["clicked"]["auc"] > 0.72


def test_a_loss_of_torchs_is_taken_row_by_row(shop):
    only = "tasks={seconds: {type: regression, loss: 'torch.nn:L1Loss'}}"
    (record,) = train(shop, only, ranks=2).records("test")
    assert record["loss"] == pytest.approx(record["seconds"]["mae"])


def mean_loss(outputs, labels):
    return torch.nn.functional.mse_loss(outputs, labels)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.epoch=1", "did you mean 'epochs'"),
        ("features.user.column=usr", "has no column 'usr'"),
        ("tasks.clicked.column=seconds", "events.csv, line 2, column 'seconds'"),
        ("train.all_to_all=bf16", "bf16 for GPUs only"),
        ("features.user.zch=1e12", "ids .* GiB on every rank"),
        ("features.user.hash=1e12", "do not fit on 2 ranks"),
        (
            "model={type: 'examples.own_model:GatedSum', hiden: 3}",
            "model.hiden: .*did you mean 'hidden'",
        ),
        ("model={type: 'examples.own_model:Gated'}", "did you mean 'GatedSum'"),
        (f"tasks.seconds.loss={__name__}:mean_loss", "must return one loss a row"),
        ("train.dense_optimizer={type: sgd, lr: 1e9}", "the train loss is (nan|inf)"),
    ],
)
def test_a_mistake_raises_on_every_rank(shop, override, message):
    shop["train"]["batch_size"] = 100
    with pytest.raises(recpatch.UserError, match=message):
        raise recpatch.UserError(mistake(recpatch.train, shop, [override], ranks=2))


def test_a_finished_run_is_never_overwritten(shop):
    run = train(shop)
    before = (run.folder / "metrics.jsonl").read_bytes(), run.result
    assert on_ranks(1, recpatch.train, shop) == [run.result]
    assert "output_dir" in mistake(recpatch.train, shop, ["seed=1"])
    assert ((run.folder / "metrics.jsonl").read_bytes(), run.result) == before


@pytest.mark.parametrize("name", ["config.yaml", "metrics.jsonl"])
def test_a_users_own_files_are_never_overwritten(shop, tmp_path, name):
    (tmp_path / name).write_text("# mine")
    assert "would overwrite" in mistake(recpatch.train, shop, [f"output_dir={tmp_path}"])
    assert (tmp_path / name).read_text() == "# mine"


def test_a_finished_run_is_not_passed_off_as_that_of_new_data(shop, shop_data, tmp_path):
    shop["data"]["root"] = str(shutil.copytree(shop_data, tmp_path / "data"))
    train(shop)
    with open(tmp_path / "data/events.csv", "a") as events:
        events.write("u1,1,1700000000,1,5.0\n")
    assert "the data has changed" in mistake(recpatch.train, shop)


class LearnedScale(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.log_scale = torch.nn.Parameter(torch.zeros(()))

    def forward(self, outputs, labels):
        return (outputs - labels).abs() / self.log_scale.exp() + self.log_scale


def test_a_loss_with_parameters_is_trained_and_saved(shop):
    weights = train(shop, f"tasks.seconds.loss={__name__}:LearnedScale", ranks=2).weights()
    assert weights["objective.tasks.1.own_loss.log_scale"] > 0.005


def test_numpy_values_are_taken_and_the_callers_generator_is_left_alone(shop):
    def run():
        torch.manual_seed(5)
        state = torch.get_rng_state()
        steps = recpatch.train({**shop, "train": {"max_steps": np.int64(2)}})["steps"]
        return steps, torch.equal(torch.get_rng_state(), state)

    assert on_ranks(1, run) == [(2, True)]


def test_doubtful_settings_are_noted(shop, capfd):
    train(shop, "tasks.clicked.at_least=9")
    shown = capfd.readouterr().out
    assert "every training label of 'clicked' is the same" in shown


def test_movielens_reaches_its_baseline_with_and_without_zch(real_data, tmp_path):
    found = []
    for name in ("movielens_deepfm", "movielens_deepfm_zch"):
        config = {"extends": str(ROOT / f"configs/{name}.yaml"), "output_dir": str(tmp_path / name)}
        test = train(config, f"data.root={real_data}/ml-latest-small").result["test"]
        assert test["rows"] == 10_083
        found.append(test["liked"]["auc"])
    assert found[0] >= 0.78
    assert found[1] == pytest.approx(found[0], abs=0.01)


def test_a_large_table_starts_as_it_would_without_the_shortcuts(shop, monkeypatch):
    overrides = (
        "features.item.hash=1.2e6",
        "train.max_steps=1",
        "train.sparse_optimizer={type: sgd}",
    )
    found = train(shop, *overrides).weights()
    monkeypatch.setattr(seams.LARGE_ALLOCATION_BYTES, 2**30)
    monkeypatch.setattr(seams.RECORD_INITIAL_VALUES, lambda *_: None)
    torch.testing.assert_close(
        found, train(shop, *overrides, name="plain").weights(), rtol=0, atol=0
    )


class WantsPlainDict(GatedSum):
    def forward(self, inputs):
        assert type(inputs.embeddings) is dict
        return super().forward(inputs)


def test_a_model_of_ones_own_gets_a_plain_dict(shop):
    assert train(shop, f"model={{type: '{__name__}:WantsPlainDict'}}").result["steps"] == 8
